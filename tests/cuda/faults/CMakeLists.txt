# These tests steer the stand-in, so they use it even where there is a GPU.
kvloft_test(cuda_faults cuda_test_support nlohmann_json::nlohmann_json)
add_dependencies(cuda_faults_test cuda_stand_in cuda_test_engine kvloft)
