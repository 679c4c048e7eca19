# Compiler and linker settings for every target.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -g1 -DNDEBUG")

# Designated initialisers leave fields at their defaults on purpose. GCC 12 reports -Wrestrict
# falsely inside std::string.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-restrict)

if(KVLOFT_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -DNDEBUG -D_GLIBCXX_ASSERTIONS")
  add_compile_options(-fsanitize=${KVLOFT_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${KVLOFT_SANITIZE})
endif()

# See common/lock_rank.h.
if(KVLOFT_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL Debug)
  set(KVLOFT_CHECK_LOCKS ON)
  add_compile_definitions(KVLOFT_CHECK_LOCKS)
endif()

find_program(KVLOFT_CCACHE ccache)
if(KVLOFT_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${KVLOFT_CCACHE})
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold KVLOFT_HAVE_MOLD)
if(KVLOFT_HAVE_MOLD)
  add_link_options(-fuse-ld=mold)
endif()
add_link_options(-Wl,--as-needed)
