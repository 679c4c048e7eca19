# With CMAKE_UNITY_BUILD, the sources of each folder are compiled as one file, which takes a third
# of the time. So even private names must differ within a folder.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# kvloft_library(NAME LIBRARY...): the sources of this folder and below it, as kvloft_NAME.
function(kvloft_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  add_library(kvloft_${name} STATIC ${sources})
  target_include_directories(kvloft_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(kvloft_${name} PUBLIC ${ARGN})
  set_target_properties(kvloft_${name} PROPERTIES UNITY_BUILD_MODE GROUP)
  foreach(source ${sources})
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# kvloft_test(NAME LIBRARY...): the sources of this folder, as the GoogleTest binary NAME_test.
# Its tests carry the CTest label NAME.
function(kvloft_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cc)
  add_executable(${name}_test ${sources})
  target_link_libraries(${name}_test PRIVATE kvloft_test_support GTest::gtest_main ${ARGN})
  if(NOT KVLOFT_SANITIZE)
    target_compile_options(${name}_test PRIVATE -O0)  # Halves the time to compile a test.
  endif()
  gtest_discover_tests(${name}_test DISCOVERY_MODE PRE_TEST PROPERTIES LABELS ${name} TIMEOUT 300)
endfunction()
