pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET GLOBAL hwloc>=2.5)

kvloft_library(numa kvloft_common)
target_link_libraries(kvloft_numa PRIVATE PkgConfig::hwloc)
