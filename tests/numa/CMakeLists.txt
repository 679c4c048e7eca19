kvloft_test(numa kvloft_disk_tier kvloft_pool PkgConfig::hwloc)
