find_library(KVLOFT_GRPC_REFLECTION grpc++_reflection HINTS ${grpc_LIBDIR} REQUIRED)

kvloft_library(rpc kvloft_access kvloft_cache kvloft_peer_tier)
target_link_libraries(kvloft_rpc PRIVATE kvloft_proto kvloft_peer_proto kvloft_transfer
                      ${KVLOFT_GRPC_REFLECTION} ${CMAKE_DL_LIBS})
