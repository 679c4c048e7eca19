// gRPC and protobuf write to standard error in formats of their own.
#pragma once

namespace kvloft {

// Makes their lines part of our log. Call it before the process has started a thread.
void AdoptLibraryLogs();

}  // namespace kvloft
