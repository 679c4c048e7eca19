pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

kvloft_library(arena kvloft_common kvloft_policy absl::btree absl::inlined_vector)
target_link_libraries(kvloft_arena PRIVATE PkgConfig::xxhash)

include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::xxhash)
check_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h KVLOFT_XXH_DISPATCH)
if(KVLOFT_XXH_DISPATCH)
  target_compile_definitions(kvloft_arena PRIVATE KVLOFT_XXH_DISPATCH)
endif()
