kvloft_library(client kvloft_common)
target_link_libraries(kvloft_client PRIVATE kvloft_proto)
# GCC takes each source of a unity build for a header.
target_compile_options(kvloft_client PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# What is installed. It hides gRPC, Protocol Buffers and our own parts from the programs that use it.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(kvloft_client_shared SHARED $<TARGET_OBJECTS:kvloft_client>)
target_link_libraries(kvloft_client_shared
  PRIVATE kvloft_common kvloft_proto
  INTERFACE absl::span absl::status absl::statusor absl::strings absl::time)
target_link_options(kvloft_client_shared PRIVATE LINKER:--version-script=${exports})
target_compile_features(kvloft_client_shared INTERFACE cxx_std_20)
set_target_properties(kvloft_client_shared PROPERTIES
  EXPORT_NAME client LIBRARY_OUTPUT_NAME kvloft_client LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
