# For each alert, a sample a minute in promtool's notation: "bad" has the fault, and "good" is near it.
- alert: KvloftDown
  series:
    up{job="kvloft", instance="bad"}: 0+0x10
    up{job="kvloft", instance="good"}: 0 0 1 0 0 0 0
    up{job="other", instance="good"}: 0+0x10
  quiet_at: 4m
  fires_at: 6m
  labels: {job: kvloft, instance: bad}
  summary: bad does not answer, so its engines may compute every prompt.

- alert: KvloftAbsent
  series:
    up{job="kvloft", instance="bad"}: 1x10 stale
    up{job="other", instance="good"}: 1x50
  quiet_at: 40m
  fires_at: 42m
  labels: {job: kvloft}
  summary: Prometheus knows of no daemon.

- alert: KvloftRestarting
  series:
    kvloft_start_time_seconds{instance="bad"}: 1 1 2 3 4 4
    kvloft_start_time_seconds{instance="good"}: 1 1 2 3 3 3
  quiet_at: 3m
  fires_at: 5m
  labels: {instance: bad}
  summary: bad has restarted 3 times in half an hour.

- alert: KvloftNoEngine
  series:
    kvloft_attachments{namespace="bad", instance="a"}: 0+0x40
    kvloft_attachments{namespace="good", instance="idle"}: 0+0x40
    kvloft_attachments{namespace="good", instance="busy"}: 1x40
  quiet_at: 29m
  fires_at: 31m
  labels: {namespace: bad}
  summary: No engine is attached to any daemon.

- alert: KvloftTierFailing
  series:
    kvloft_tier_healthy{instance="bad", tier="s3"}: 0+0x10
    kvloft_tier_healthy{instance="good", tier="s3"}: 0 0 1 0 0 0 0
  quiet_at: 4m
  fires_at: 6m
  labels: {instance: bad, tier: s3}
  summary: Tier s3 of bad is failing.

- alert: KvloftDriveFailing
  series:
    kvloft_drive_healthy{instance="bad", tier="disk", path="/a"}: 0+0x10
    kvloft_drive_healthy{instance="bad", tier="disk", path="/b"}: 1+0x10
    kvloft_tier_healthy{instance="bad", tier="disk"}: 1+0x10
    kvloft_drive_healthy{instance="all failed", tier="disk", path="/a"}: 0+0x10
    kvloft_tier_healthy{instance="all failed", tier="disk"}: 0+0x10
  quiet_at: 4m
  fires_at: 6m
  labels: {instance: bad, tier: disk, path: /a}
  summary: Drive /a of bad is failing.

- alert: KvloftDamage
  series:
    kvloft_tier_checksum_failures_total{instance="bad", tier="disk"}: 0 0 0 1
    kvloft_tier_checksum_failures_total{instance="good", tier="disk"}: 7 7 7 7
  quiet_at: 2m
  fires_at: 3m
  labels: {instance: bad, tier: disk}
  summary: Tier disk of bad has damaged chunks.

- alert: KvloftAuditStoppedEngine
  series:
    kvloft_stopped_engines{instance="bad"}: 0 0 0 1 1
    kvloft_stopped_engines{instance="good"}: 0+0x4
    kvloft_audits_total{instance="good", result="failed"}: 0 0 0 1 1
  quiet_at: 2m
  fires_at: 3m
  labels: {instance: bad}
  summary: An engine on bad has stopped using a namespace whose hits differ from what it computes.

- alert: KvloftLoadsFailing
  series:
    kvloft_lookup_tokens_total{instance="bad"}: 0+1000x20
    kvloft_missed_tokens_total{instance="bad", reason="deadline"}: 0+8x20
    kvloft_missed_tokens_total{instance="bad", reason="io_error"}: 0+4x20
    kvloft_missed_tokens_total{instance="bad", reason="copy_failed"}: 0+3x20
    kvloft_lookup_tokens_total{instance="good"}: 0+1000x20
    kvloft_missed_tokens_total{instance="good", reason="deadline"}: 0+9x20
    kvloft_missed_tokens_total{instance="good", reason="never_seen"}: 0+900x20
  quiet_at: 9m
  fires_at: 12m
  labels: {instance: bad}
  summary: bad fails to load 1.5% of the tokens that are looked up.

- alert: KvloftPoolRefusesStores
  series:
    kvloft_tier_dropped_chunks_total{instance="bad", tier="memory", reason="pool_full"}: 0+1x20
    kvloft_tier_dropped_chunks_total{instance="good", tier="memory", reason="pool_full"}: 0 50x20
    kvloft_tier_dropped_chunks_total{instance="good", tier="memory", reason="cancelled"}: 0+1x20
  quiet_at: 14m
  fires_at: 17m
  labels: {instance: bad, tier: memory, reason: pool_full}
  summary: The pool of bad drops stores as pool_full.

- alert: KvloftPoolRefusesStores
  series:
    kvloft_tier_dropped_chunks_total{instance="bad", tier="memory", reason="no_memory"}: 0+1x20
  quiet_at: 14m
  fires_at: 17m
  labels: {instance: bad, tier: memory, reason: no_memory}
  summary: The pool of bad drops stores as no_memory.

- alert: KvloftPoolRefusesStores
  series:
    kvloft_tier_dropped_chunks_total{instance="bad", tier="memory", reason="too_large"}: 0+1x20
  quiet_at: 14m
  fires_at: 17m
  labels: {instance: bad, tier: memory, reason: too_large}
  summary: The pool of bad drops stores as too_large.

- alert: KvloftTierTooSlow
  series:
    kvloft_tier_dropped_chunks_total{instance="bad", tier="fs", reason="backlog"}: 0+1x40
    kvloft_tier_dropped_chunks_total{instance="good", tier="fs", reason="backlog"}: 0+9x10 90x30
    kvloft_tier_dropped_chunks_total{instance="good", tier="fs", reason="unread"}: 0+9x40
  quiet_at: 29m
  fires_at: 32m
  labels: {instance: bad, tier: fs, reason: backlog}
  summary: Tier fs of bad cannot keep up with stores.

- alert: KvloftCacheTooSmall
  series:
    kvloft_lookup_tokens_total{instance="bad"}: 0+100x70
    kvloft_missed_tokens_total{instance="bad", reason="evicted"}: 0+25x70
    kvloft_lookup_tokens_total{instance="good"}: 0+100x70
    kvloft_missed_tokens_total{instance="good", reason="evicted"}: 0+19x70
    kvloft_missed_tokens_total{instance="good", reason="never_seen"}: 0+80x70
  quiet_at: 59m
  fires_at: 62m
  labels: {instance: bad}
  summary: bad had evicted 25% of the tokens that are looked up.

- alert: KvloftStagedCopies
  series:
    kvloft_engine_ranks{instance="bad", copy_path="staged"}: 8x20
    kvloft_engine_ranks{instance="good", copy_path="staged"}: 0+0x20
    kvloft_engine_ranks{instance="good", copy_path="cuda-ipc"}: 8x20
  quiet_at: 14m
  fires_at: 16m
  labels: {instance: bad, copy_path: staged}
  summary: 8 ranks on bad copy by themselves, which is slower.

- alert: KvloftDriveWear
  series:
    kvloft_tier_info{instance="bad", tier="nvme", type="disk"}: 1x430
    kvloft_tier_capacity_bytes{instance="bad", tier="nvme"}: 1440x430
    kvloft_tier_written_bytes_total{instance="bad", tier="nvme"}: 0+4x430
    kvloft_tier_info{instance="good", tier="nvme", type="disk"}: 1x430
    kvloft_tier_capacity_bytes{instance="good", tier="nvme"}: 1440x430
    kvloft_tier_written_bytes_total{instance="good", tier="nvme"}: 0+2x430
    kvloft_tier_info{instance="good", tier="memory", type="memory"}: 1x430
    kvloft_tier_capacity_bytes{instance="good", tier="memory"}: 1440x430
    kvloft_tier_written_bytes_total{instance="good", tier="memory"}: 0+90x430
  quiet_at: 6h
  fires_at: 7h
  labels: {instance: bad, tier: nvme}
  summary: Tier nvme of bad writes 4.0 times its size a day.

- alert: KvloftPurgePending
  series:
    kvloft_tier_purge_pending{instance="bad", tier="s3"}: 1x70
    kvloft_tier_purge_pending{instance="good", tier="s3"}: 1x50 0+0x20
  quiet_at: 59m
  fires_at: 61m
  labels: {instance: bad, tier: s3}
  summary: Tier s3 of bad still has purged chunks.

- alert: KvloftPurgeWaitsForAbsentStorage
  series:
    kvloft_absent_storage_purge_pending{instance="bad"}: 1x70
    kvloft_absent_storage_purge_pending{instance="good"}: 1x50 0+0x20
  quiet_at: 59m
  fires_at: 61m
  labels: {instance: bad}
  summary: A purge on bad waits for storage that is away.
