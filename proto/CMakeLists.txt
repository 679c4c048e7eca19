find_program(KVLOFT_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)

set(source ${CMAKE_CURRENT_SOURCE_DIR}/kvloft/v1/kvloft.proto)
set(stem ${CMAKE_CURRENT_BINARY_DIR}/kvloft/v1/kvloft)
add_custom_command(
  OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
  COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. --grpc_out=.
          --plugin=protoc-gen-grpc=${KVLOFT_GRPC_PLUGIN} ${source}
  DEPENDS ${source})

add_library(kvloft_proto STATIC ${stem}.pb.cc ${stem}.grpc.pb.cc)
target_include_directories(kvloft_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(kvloft_proto PUBLIC protobuf::libprotobuf PkgConfig::grpc)
