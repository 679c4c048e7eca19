# Prometheus rules. None pages anybody: without kvloft, engines are slower and still correct.
# They expect the daemons in the job "kvloft".
groups:
  - name: kvloft
    rules:
      - alert: KvloftDown
        expr: up{job="kvloft"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so its engines may compute every prompt."
          action: >-
            Read the daemon's log, whose last error names the cause. If it serves, let Prometheus's
            namespace through the NetworkPolicy.

      - alert: KvloftAbsent
        expr: absent(up{job="kvloft"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Prometheus knows of no daemon.
          action: >-
            See whether the pods are Pending, and whether Prometheus selects the PodMonitor by its
            labels.

      - alert: KvloftRestarting
        expr: changes(kvloft_start_time_seconds[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted {{ $value }} times in half an hour."
          action: >-
            Read the log before each start. Raise the memory limit if it was killed for memory, and
            run kvloft doctor --gpu if a GPU has failed.

      - alert: KvloftNoEngine
        expr: sum by (namespace) (kvloft_attachments) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: No engine is attached to any daemon.
          action: >-
            Read the engine's log, where the connector says why. Check --kv-transfer-config, and
            that the engine's user may open the socket at KVLOFT_ADDRESS.

      - alert: KvloftTierFailing
        expr: kvloft_tier_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} of {{ $labels.instance }} is failing."
          action: >-
            kvloft status has its last error. Mend the drive, mount, bucket or network; the tier
            returns by itself.

      - alert: KvloftDriveFailing
        expr: kvloft_drive_healthy == 0 and ignoring (path) kvloft_tier_healthy == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Drive {{ $labels.path }} of {{ $labels.instance }} is failing."
          action: >-
            kvloft status has its last error. Repair, mount or replace it; the other drives serve
            meanwhile, and it rejoins by itself. If the old drive is gone for good, run
            kvloft retire PATH, or purges keep waiting for it.

      - alert: KvloftDamage
        expr: increase(kvloft_tier_checksum_failures_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} of {{ $labels.instance }} has damaged chunks."
          action: >-
            They became misses, and a few are normal after a power loss. If more follow, run
            kvloft fsck and check the drive's or the memory's error counters.

      - alert: KvloftAuditStoppedEngine
        expr: kvloft_stopped_engines > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            An engine on {{ $labels.instance }} has stopped using a namespace whose hits differ from
            what it computes.
          action: >-
            Other engines may still load that KV. kvloft status names the namespace: purge it by
            name, find what differs between the engines that share it, and restart the engine.

      - alert: KvloftLoadsFailing
        expr: |
          sum without (reason) (
            rate(kvloft_missed_tokens_total{reason=~"deadline|io_error|copy_failed"}[5m])
          ) / rate(kvloft_lookup_tokens_total[5m]) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} fails to load {{ $value | humanizePercentage }} of the tokens
            that are looked up.
          action: >-
            Requests wait for these loads and are then computed. Run kvloft doctor, which names the
            reason, and look for the tier with the high p99.

      - alert: KvloftPoolRefusesStores
        expr: |
          rate(kvloft_tier_dropped_chunks_total{reason=~"pool_full|no_memory|too_large"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The pool of {{ $labels.instance }} drops stores as {{ $labels.reason }}."
          action: For no_memory, make room in the pool's tmpfs. Otherwise enlarge the pool.

      - alert: KvloftTierTooSlow
        expr: rate(kvloft_tier_dropped_chunks_total{reason="backlog"}[5m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Tier {{ $labels.tier }} of {{ $labels.instance }} cannot keep up with stores."
          action: >-
            What it drops is a miss later. Add drives or bandwidth, or enlarge the pool if the
            stores come in bursts.

      - alert: KvloftCacheTooSmall
        expr: |
          sum without (reason) (rate(kvloft_missed_tokens_total{reason="evicted"}[30m]))
            / rate(kvloft_lookup_tokens_total[30m]) > 0.2
        for: 1h
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.instance }} had evicted {{ $value | humanizePercentage }} of the tokens that
            are looked up.
          action: Enlarge or add a tier. The capacity curve shows what each size would hit.

      - alert: KvloftStagedCopies
        expr: kvloft_engine_ranks{copy_path="staged"} > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} ranks on {{ $labels.instance }} copy by themselves, which is slower."
          action: >-
            kvloft status says why. Mostly the daemon cannot see the GPUs: give it the NVIDIA
            runtime, NVIDIA_VISIBLE_DEVICES=all and the engine's user.

      - alert: KvloftDriveWear
        expr: |
          86400 * rate(kvloft_tier_written_bytes_total[1h]) / kvloft_tier_capacity_bytes > 3
            and ignoring (type) kvloft_tier_info{type="disk"}
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: >-
            Tier {{ $labels.tier }} of {{ $labels.instance }} writes {{ $value | printf "%.1f" }}
            times its size a day.
          action: Compare that with the drives' rating, and give the tier a write-budget.

      - alert: KvloftPurgePending
        expr: kvloft_tier_purge_pending == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Tier {{ $labels.tier }} of {{ $labels.instance }} still has purged chunks."
          action: >-
            They are not served, but their bytes remain. Mend the tier, or make it writable, and
            the daemon erases them.

      - alert: KvloftPurgeWaitsForAbsentStorage
        expr: kvloft_absent_storage_purge_pending > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A purge on {{ $labels.instance }} waits for storage that is away."
          action: >-
            kvloft status names it. Put it back in the settings, or destroy it and run kvloft retire.
