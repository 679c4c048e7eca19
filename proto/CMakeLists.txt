find_program(KVLOFT_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

# proto_library(TARGET NAME): the messages and the services of kvloft/v1/NAME.proto.
function(proto_library target name)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/kvloft/v1/${name}.proto)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/kvloft/v1/${name})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
            --plugin=protoc-gen-grpc=${KVLOFT_GRPC_PLUGIN} ${source}
    DEPENDS ${source})
  add_library(${target} STATIC ${stem}.pb.cc ${stem}.grpc.pb.cc)
  target_include_directories(${target} SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf PkgConfig::grpc)
endfunction()

proto_library(kvloft_proto kvloft)
proto_library(kvloft_peer_proto peer)
add_dependencies(kvloft_proto kvloft_peer_proto)  # So one target generates every header.
