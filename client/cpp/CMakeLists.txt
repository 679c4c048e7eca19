kvloft_library(client kvloft_common)
target_link_libraries(kvloft_client PRIVATE kvloft_proto)
# GCC takes each source of a unity build for a header.
target_compile_options(kvloft_client PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
