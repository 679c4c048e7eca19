add_library(kvloft_test_support INTERFACE)
target_link_libraries(kvloft_test_support INTERFACE kvloft_common GTest::gmock)
target_compile_definitions(kvloft_test_support INTERFACE
  KVLOFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}" KVLOFT_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
