kvloft_test(numa kvloft_tiers PkgConfig::hwloc)
