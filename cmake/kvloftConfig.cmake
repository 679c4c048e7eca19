# Read by find_package(kvloft). It defines the target kvloft::client.

include(CMakeFindDependencyMacro)
find_dependency(absl)
include("${CMAKE_CURRENT_LIST_DIR}/kvloftTargets.cmake")
