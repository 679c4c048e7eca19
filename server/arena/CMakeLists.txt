kvloft_library(arena kvloft_core kvloft_policy absl::btree absl::inlined_vector)
target_link_libraries(kvloft_arena PRIVATE PkgConfig::xxhash)
