# The settings of the systemd service. "kvloft serve --help" lists the keys.
# Validate changes with: kvloft serve --config /etc/kvloft/kvloft.yaml --check

listen: unix:///run/kvloft/kvloft.sock
metrics: 127.0.0.1:9464

# Without a size, the pool takes a quarter of the memory there is room for.
#memory: 64GiB
memory-path: /dev/shm/kvloft

# A disk tier belongs on a local NVMe drive, in a folder that the user kvloft may write to. For
# several drives, write a list with a folder on each.
#tiers:
#  - type: disk
#    path: /var/cache/kvloft
#    size: 1TB

# Once there are tenants, only those with "admin: true" may see and purge everything.
#tenants:
#  - {name: search, user: search}
#  - {name: ops, user: root, admin: true}
