# An example for a node with one NVMe drive. docs/configuration.md explains each key.
# Validate changes with: kvloft serve --config /etc/kvloft/kvloft.yaml --check

listen: unix:///run/kvloft/kvloft.sock
metrics: 127.0.0.1:9464

memory: 64GiB
memory-path: /dev/shm/kvloft

tiers:
  - type: disk
    # Put this on a local NVMe drive. For several drives, write a list with a folder on each.
    path: /var/cache/kvloft
    size: 1TB
