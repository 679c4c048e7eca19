// Keeps gRPC working when it cannot start a thread. Any thread may call these.
//
// gRPC 1.51 has three faults there. At start-up it aborts. Its executor, which finishes the writes
// of every connection, goes on queueing work for a thread that never came, so connections hang for
// good. And its pool for streams counts each such thread against its quota for ever. gRPC has no
// hook for any of this, so grpc_threads.cc wraps the constructor of its threads.
#pragma once

namespace kvloft {

// From now on, a thread that gRPC cannot start ends the process with a message.
void BeginGrpcStartUp();
// From now on it does not. This starts a few threads that stand in for those of the executor.
void EndGrpcStartUp();

// Call it every second. Where the stand-ins did not suffice, it starts another once that is
// possible.
void ReplaceMissingGrpcThreads();
// How many threads for streams gRPC could not start, and still counts.
int FailedStreamThreads();

// Makes their lines part of our log. Call it before the process has started a thread.
void AdoptLibraryLogs();

}  // namespace kvloft
