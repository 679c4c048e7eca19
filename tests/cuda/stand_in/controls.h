// How a test steers and watches the stand-in for libcuda.so.1, in every process at once: they all
// map the file that $CUDA_STAND_IN_CONTROLS names. Without that variable each has its own.
//
// Each process also reads CUDA_VISIBLE_DEVICES (ordinals only), and CUDA_STAND_IN_VERSION, which is
// 13000 unless set. The default stream is left to the test's own copies: they end before the call
// returns, and are neither counted nor made to fail.
//
// A trial is a copy to or from memory that a process allocated while it had another's mapped, as
// the daemon does to time the ways. Trials have a count of their own, and meet failures, pauses and
// faults only if `trials_too` is set.
//
// Events tell the time from a model of costs and read no clock, so a measurement always comes out
// the same. With no extra costs, kvloft's default ways are the quickest or nearly so.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace kvloft::stand_in {

inline constexpr int kGpus = 3;
inline constexpr std::array<int, kGpus> kNumaNodes = {0, 0, 1};
inline constexpr char kGpuName[] = "kvloft stand-in (no GPU; figures mean nothing)";
inline constexpr char kControlsVariable[] = "CUDA_STAND_IN_CONTROLS";
// Names a file that gets a line for each copy: its allocation's size, its width and its rows.
inline constexpr char kCopyLogVariable[] = "CUDA_STAND_IN_COPY_LOG";

enum class Call {
  kRetain,
  kHostRegister,
  kCopy,  // A single call.
  kBatch,
  kStridedBatch,
  kEventCreate,
  kEventSynchronize,
  kTwoD,
  kAllocate,
  kCount
};

// The model: a link of 50 GB/s, and a cost for each call and for each descriptor.
inline constexpr double kBytesPerNanosecond = 50;
inline constexpr double kCallNanoseconds = 2000;
inline constexpr double kDescriptorNanoseconds = 300;

// After `skip` more calls, the next `times` return the CUresult `error`.
struct Failure {
  std::atomic<int> error;
  std::atomic<int> skip;
  std::atomic<int> times;
};

// How one of the four calls that copy behaves.
struct Quirks {
  std::atomic<int> extra_row_nanoseconds;
  // The call succeeds, but each descriptor gets a bit wrong.
  std::atomic<bool> miscopies;
  // The call does not return for as long as this is set.
  std::atomic<bool> hangs;
};

// tests/cuda/stand_in_controls.py mirrors it.
struct Settings {
  Quirks& QuirksOf(Call call) { return quirks[static_cast<size_t>(call)]; }

  // The next work that a stream runs ends its context with this CUresult.
  std::atomic<int> fault;
  std::array<Failure, static_cast<size_t>(Call::kCount)> failures;
  std::array<Quirks, static_cast<size_t>(Call::kCount)> quirks;
  std::atomic<bool> trials_too;
  // Streams take work but run none.
  std::atomic<bool> paused;
  // Each copy to a GPU, other than a trial, gets a bit wrong.
  std::atomic<bool> corrupt;
  // Copies are checked and counted, but touch no memory.
  std::atomic<bool> dry;
  // GPUs reach registered memory at other addresses than the host does, as under WSL.
  std::atomic<bool> host_addresses_differ;
};

struct Counts {
  // What exists now, unless its process was killed.
  std::array<std::atomic<int64_t>, kGpus> contexts;
  std::atomic<int64_t> open_handles;
  std::atomic<int64_t> pinned_bytes;
  // What has happened.
  std::atomic<int64_t> handle_opens;
  std::atomic<int64_t> last_closing_thread;
  std::atomic<int64_t> batches;
  std::atomic<int64_t> batched_copies;
  std::atomic<int64_t> single_copies;
  std::atomic<int64_t> strided_batches;
  std::atomic<int64_t> strided_copies;  // In a batch or not.
  std::atomic<int64_t> copied_bytes;
  std::atomic<int64_t> pageable_copies;
  std::atomic<int64_t> trial_calls;
  std::atomic<int64_t> hung_calls;
  // Waits that would keep a core busy.
  std::atomic<int64_t> spins;
  // Copies that met memory which had been closed, freed or unpinned since they were queued.
  std::atomic<int64_t> late_copies;

  int64_t descriptors() const { return batched_copies + single_copies + strided_copies; }
};

struct Controls {
  Settings settings;
  Counts counts;

  // An allocation takes memory for as long as any process holds a lock on the byte of the file
  // whose offset is its index here. So, as on a GPU, a mapping keeps a dead exporter's memory.
  struct Charge {
    std::atomic<int> gpu;
    std::atomic<uint64_t> size_bytes;
  };
  std::array<Charge, 1024> charges;
  std::atomic<uint32_t> next_charge;
};

}  // namespace kvloft::stand_in
