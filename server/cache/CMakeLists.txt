kvloft_library(cache kvloft_pool kvloft_transfer)
target_link_libraries(kvloft_cache PRIVATE PkgConfig::xxhash)
