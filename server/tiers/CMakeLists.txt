pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing)

kvloft_library(tiers kvloft_arena)
target_link_libraries(kvloft_tiers PRIVATE PkgConfig::uring)
