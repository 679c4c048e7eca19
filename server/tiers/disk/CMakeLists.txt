pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing)

kvloft_library(disk_tier kvloft_arena kvloft_numa kvloft_tier)
target_link_libraries(kvloft_disk_tier PRIVATE PkgConfig::uring)
