# Rows of the benchmark table. They live here because they need the stand-in.
add_executable(kvloft-descriptors descriptors.cc)
target_link_libraries(kvloft-descriptors PRIVATE kvloft_test_support kvloft_arena kvloft_client
                      kvloft_transfer ${CMAKE_DL_LIBS})
add_dependencies(kvloft-descriptors cuda_stand_in kvloft)
