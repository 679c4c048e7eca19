add_library(kvloft_policy INTERFACE)
target_include_directories(kvloft_policy INTERFACE ${PROJECT_SOURCE_DIR})
