// The stand-in's state in one process. One lock guards all of it.
#pragma once

#include <cuda.h>

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "common/unique_fd.h"
#include "tests/cuda/stand_in/controls.h"

struct CUctx_st {
  int gpu = 0;
  int retains = 0;
  unsigned flags = 0;
  CUresult sticky = CUDA_SUCCESS;
};

namespace kvloft::stand_in {

// GPU memory that has no address yet. Its handles, mappings and exported descriptors all keep it.
struct Physical {
  struct Facts {
    uint64_t size_bytes = 0;
    int gpu = 0;
    bool exportable = false;
  };

  Facts facts;
  UniqueFd file;
  UniqueFd charge_lock;
  int handles = 0;
};

// GPU memory is a memfd. Its device address is a second range, which faults if the host touches it.
struct Allocation {
  ~Allocation();

  CUcontext context = nullptr;  // Null once it is freed or closed.
  CUdeviceptr address = 0;
  uint64_t size_bytes = 0;
  std::byte* bytes = nullptr;
  UniqueFd file;
  uint64_t inode = 0;
  uint32_t charge = 0;
  UniqueFd charge_lock;
  int opens = 0;  // 0 in the exporter.
  // Set for a mapping by cuMemMap, which no context owns: `context` is then that of its GPU.
  std::shared_ptr<Physical> physical;
  bool accessible = true;
  bool for_trials = false;
};

struct Registration {
  CUcontext context = nullptr;  // Null once it is unregistered.
  uint64_t size_bytes = 0;
  bool portable = false;
};

// `rows` runs of `width_bytes`.
struct Copy {
  bool to_device = false;
  CUdeviceptr device = 0;
  std::byte* host = nullptr;
  uint64_t width_bytes = 0;
  uint64_t rows = 1;
  uint64_t device_pitch_bytes = 0;
  uint64_t host_pitch_bytes = 0;

  std::shared_ptr<Allocation> allocation;
  std::shared_ptr<Registration> registration;  // Null for pageable memory.
  std::vector<std::byte> staged;               // A pageable source, as it was during the call.
  bool untranslated = false;                   // The GPU does not know the host's address.
  bool miscopied = false;
};

}  // namespace kvloft::stand_in

struct CUstream_st {
  CUcontext context = nullptr;
  std::deque<std::vector<kvloft::stand_in::Copy>> work;
  uint64_t submitted = 0;
  uint64_t finished = 0;
  double nanoseconds = 0;  // What the model charges for all that was submitted.
  bool closing = false;
  std::thread thread;
};

struct CUevent_st {
  CUcontext context = nullptr;
  unsigned flags = 0;
  std::shared_ptr<CUstream_st> stream;  // Null if there is nothing to wait for.
  uint64_t position = 0;
  double nanoseconds = 0;
};

namespace kvloft::stand_in {

inline constexpr int kMaxPitchBytes = 2147483647;

struct Driver {
  Driver();

  std::mutex mutex;
  std::condition_variable changed;
  int version = 13000;
  std::string controls_path;
  Controls* controls = nullptr;
  bool initialised = false;
  std::vector<int> gpus;  // By ordinal.
  std::array<CUctx_st, kGpus> contexts;
  std::map<CUdeviceptr, std::shared_ptr<Allocation>> allocations;
  std::map<CUdeviceptr, uint64_t> reservations;
  std::map<CUmemGenericAllocationHandle, std::shared_ptr<Physical>> handles;
  std::map<uintptr_t, std::shared_ptr<Registration>> registrations;
  std::map<CUstream, std::shared_ptr<CUstream_st>> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
};

Driver& TheDriver();
inline Settings& settings() { return TheDriver().controls->settings; }
inline Counts& counts() { return TheDriver().controls->counts; }

// Holds the lock for a call that needs a current context. `error` says whether it may go on.
struct Entry {
  Entry();

  Driver& driver = TheDriver();
  std::unique_lock<std::mutex> lock{driver.mutex};
  CUcontext context = nullptr;
  CUresult error = CUDA_SUCCESS;
};

// The failure that a test has asked for, if it is due.
CUresult Injected(Call call);

// The rest need the lock.
std::shared_ptr<Allocation> AllocationAt(CUdeviceptr address);
uint64_t FreeBytes(int gpu);
// Returns the index of a new charge, which counts for as long as a descriptor from HoldCharge is
// open.
uint32_t Charge(int gpu, uint64_t size_bytes);
UniqueFd HoldCharge(uint32_t charge);
// Finds the copy's allocation and registration, and fails if it does not keep within them.
CUresult Locate(CUcontext context, Copy& copy);
void ReleaseMemoryOf(CUcontext context);
CUresult Run(const Copy& copy);
// Whether the test's failures, pauses and faults apply to `copy`.
inline bool IsSteered(const Copy& copy) {
  return !copy.allocation->for_trials || settings().trials_too;
}
// Ends a `call` whose copies have been located. It returns at once, unless it is made to hang or
// pageable memory is to be written.
CUresult Enqueue(Entry& entry, CUstream handle, Call call, std::vector<Copy> copies);

// cuMemcpyBatchAsync and cuMemcpy3DBatchAsync as CUDA 12.8 has them.
CUresult MemcpyBatchV12(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t count,
                        CUmemcpyAttributes* attributes, size_t* firsts, size_t attribute_count,
                        size_t* failed_index, CUstream stream);
CUresult Memcpy3DBatchV12(size_t count, CUDA_MEMCPY3D_BATCH_OP* entries, size_t* failed_index,
                          unsigned long long flags, CUstream stream);

}  // namespace kvloft::stand_in
