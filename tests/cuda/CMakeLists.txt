# The stand-in for the driver. Python loads it too, so it is built without sanitizers.
file(GLOB sources CONFIGURE_DEPENDS stand_in/*.cc)
add_library(cuda_stand_in SHARED ${sources})
target_include_directories(cuda_stand_in PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_options(cuda_stand_in PRIVATE -fno-sanitize=all)
target_link_options(cuda_stand_in PRIVATE -fno-sanitize=all)
target_link_libraries(cuda_stand_in PRIVATE Threads::Threads)
set_target_properties(cuda_stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/cuda-stand-in)

add_executable(cuda_test_engine support/engine_main.cc)
target_link_libraries(cuda_test_engine PRIVATE kvloft_client)

add_library(cuda_test_support STATIC support/child.cc support/rank.cc support/test_driver.cc)
target_link_libraries(cuda_test_support PUBLIC kvloft_test_support kvloft_client kvloft_transfer
                      ${CMAKE_DL_LIBS})
target_compile_options(cuda_test_support PRIVATE -O1)

kvloft_test(cuda cuda_test_support)
add_dependencies(cuda_test cuda_stand_in cuda_test_engine kvloft)
