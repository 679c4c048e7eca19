# The values of the chart's main variants.
default: {}

drives:
  pool: {size: 1Ti, hostPath: /dev/shm}
  tiers:
    - {type: disk, hostPath: [/mnt/nvme0, /mnt/nvme1], size: 7TB, write-budget: 20TB}
    - {type: disk, hostPath: /mnt/sata, size: 4000000000000}
  seccompProfile: {type: Localhost, localhostProfile: io-uring.json}
  config: {log-format: json, ttl: 7d}

shared:
  pool: {size: 256Gi}
  tiers:
    - {type: fs, claim: cephfs, size: 3TiB}
    - type: s3
      url: s3://bucket/prefix
      endpoint: https://127.0.0.1:9
      size: 10TiB
      secret: s3-keys
      tls-ca: /etc/kvloft/secrets/storage-ca/ca.crt
  secrets: [storage-ca]

peers:
  tiers: [{type: peer, secret: kvloft-tls}]

tenants:
  tiers: [{type: peer, secret: kvloft-tls, lookup-timeout: 5s}]
  secrets: [tokens]
  config:
    tenants:
      - {name: search, user: 1000660000, quota: 25%}
      - {name: support, token-file: /etc/kvloft/secrets/tokens/support, admin: true}

scheduling:
  runAsUser: 1000660000
  runtimeClassName: ""
  serviceAccountName: default
  priorityClassName: system-node-critical
  imagePullSecrets: [{name: registry}]
  nodeSelector: {pool: gpu}
  tolerations: []
  daemonSet: {maxUnavailable: 10%}
  requests: {cpu: 500m, memoryBesidePool: 16Gi}
  monitoring: {namespace: observe, labels: {team: serving}}
