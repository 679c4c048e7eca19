"""The messages of kvloft.proto, as protoc 3.21 writes them: any protobuf from 5.29 loads that."""
