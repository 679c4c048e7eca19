pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET GLOBAL libxxhash)

kvloft_library(core kvloft_common absl::btree absl::function_ref)
target_link_libraries(kvloft_core PRIVATE PkgConfig::xxhash)

include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::xxhash)
check_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h KVLOFT_XXH_DISPATCH)
if(KVLOFT_XXH_DISPATCH)
  target_compile_definitions(kvloft_core PRIVATE KVLOFT_XXH_DISPATCH)
endif()
