// Workarounds that depend on gRPC's version. Any thread may call these, unless noted.
//
// gRPC 1.51 has three bugs when it cannot start a thread. At start-up it aborts. Its executor,
// which finishes the writes of every connection, goes on queueing work for the missing thread, so
// connections hang forever. And its pool for streams counts the missing thread against its quota
// forever. gRPC has no hook for any of this, so grpc_compat.cc wraps the constructor of its
// threads.
#pragma once

namespace kvloft {

// Until EndGrpcStartUp, a thread that gRPC fails to start ends the process with a clear message.
void BeginGrpcStartUp();
// Makes such failures survivable. It starts a few spare threads, which take over the work of any
// executor thread that gRPC fails to start.
void EndGrpcStartUp();

// Call it every second. If the spare threads have run out, it tries to start another.
void ReplaceMissingGrpcThreads();
// Returns how many stream threads gRPC failed to start but still counts against its quota.
int FailedStreamThreads();

// Sends the log lines of gRPC and protobuf to our log, where they would otherwise go to standard
// error in formats of their own. Call it before the process has started a thread.
void AdoptLibraryLogs();

}  // namespace kvloft
