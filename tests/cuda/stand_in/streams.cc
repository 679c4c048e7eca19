// Streams, each run by a thread of its own, and events.
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <ranges>

#include "tests/cuda/stand_in/driver.h"

namespace kvloft::stand_in {
namespace {

// Work never starts at once, so that a caller who forgets to wait reads old bytes.
constexpr std::chrono::milliseconds kLag(1);

void LogCopies(const std::vector<Copy>& copies) {
  const char* path = std::getenv(kCopyLogVariable);
  if (path == nullptr) return;
  std::ofstream log(path, std::ios::app);
  for (const Copy& copy : copies) {
    log << copy.allocation->size_bytes << ' ' << copy.width_bytes << ' ' << copy.rows << '\n';
  }
}

void RunNext(CUstream_st& stream) {
  CUresult& sticky = stream.context->sticky;
  if (!sticky && IsSteered(stream.work.front().front())) {
    sticky = static_cast<CUresult>(settings().fault.exchange(CUDA_SUCCESS));
  }
  // A batch promises no order.
  for (const Copy& copy : std::views::reverse(stream.work.front())) {
    if (!sticky) sticky = Run(copy);
    if (!sticky && !copy.allocation->for_trials) {
      counts().copied_bytes += copy.rows * copy.width_bytes;
    }
  }
  stream.work.pop_front();
  ++stream.finished;
}

void Serve(CUstream_st& stream) {
  Driver& driver = TheDriver();
  std::unique_lock lock(driver.mutex);
  while (true) {
    driver.changed.wait(lock, [&] { return stream.closing || !stream.work.empty(); });
    if (stream.work.empty()) return;
    const bool steered = IsSteered(stream.work.front().front());
    lock.unlock();
    if (steered) std::this_thread::sleep_for(kLag);
    lock.lock();
    for (size_t due = stream.work.size(); due > 0 && !(steered && settings().paused); --due) {
      RunNext(stream);
    }
    driver.changed.notify_all();
  }
}

// Null unless it is a stream of the current context.
std::shared_ptr<CUstream_st> Find(const Entry& entry, CUstream handle) {
  const auto found = entry.driver.streams.find(handle);
  if (found == entry.driver.streams.end() || handle->context != entry.context) return nullptr;
  return found->second;
}

CUresult WaitFor(Entry& entry, const std::shared_ptr<CUstream_st>& stream, uint64_t position) {
  entry.driver.changed.wait(entry.lock, [&] { return stream->finished >= position; });
  return entry.context->sticky;
}

bool Known(const Entry& entry, CUevent event) {
  return entry.driver.events.contains(event) && event->context == entry.context;
}

void HangIfAsked(Entry& entry, const Quirks& quirks) {
  if (!quirks.hangs) return;
  ++counts().hung_calls;
  entry.lock.unlock();
  while (quirks.hangs) std::this_thread::sleep_for(kLag);
  entry.lock.lock();
}

void Count(Call call, const std::vector<Copy>& copies) {
  if (copies.front().allocation->for_trials) {
    ++counts().trial_calls;
  } else if (call == Call::kBatch) {
    ++counts().batches;
    counts().batched_copies += copies.size();
  } else if (call == Call::kCopy) {
    ++counts().single_copies;
  } else {
    if (call == Call::kStridedBatch) ++counts().strided_batches;
    counts().strided_copies += copies.size();
  }
}

double CostOf(const Copy& copy, const Quirks& quirks) {
  const double row_nanoseconds =
      static_cast<double>(copy.width_bytes) / kBytesPerNanosecond + quirks.extra_row_nanoseconds;
  return kDescriptorNanoseconds + static_cast<double>(copy.rows) * row_nanoseconds;
}

}  // namespace

CUresult Enqueue(Entry& entry, CUstream handle, Call call, std::vector<Copy> copies) {
  const auto stream = Find(entry, handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  const Quirks& quirks = settings().QuirksOf(call);
  if (IsSteered(copies.front())) {
    HangIfAsked(entry, quirks);
    if (const CUresult error = Injected(call)) return error;
  }
  Count(call, copies);
  stream->nanoseconds += kCallNanoseconds;
  bool synchronous = false;
  for (Copy& copy : copies) {
    stream->nanoseconds += CostOf(copy, quirks);
    copy.miscopied =
        quirks.miscopies || (settings().corrupt && copy.to_device && !copy.allocation->for_trials);
    if (copy.registration != nullptr) continue;
    ++counts().pageable_copies;
    if (copy.to_device) {
      copy.staged.assign(copy.host,
                         copy.host + (copy.rows - 1) * copy.host_pitch_bytes + copy.width_bytes);
      copy.host = copy.staged.data();
    } else {
      synchronous = true;
    }
  }
  LogCopies(copies);
  stream->work.push_back(std::move(copies));
  ++stream->submitted;
  entry.driver.changed.notify_all();
  return synchronous ? WaitFor(entry, stream, stream->submitted) : CUDA_SUCCESS;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.
extern "C" {

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  if (flags > CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  const auto stream = std::make_shared<CUstream_st>();
  stream->context = entry.context;
  stream->thread = std::thread(Serve, std::ref(*stream));
  *handle = stream.get();
  entry.driver.streams[*handle] = stream;
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
  Entry entry;
  if (entry.error || handle == nullptr) return entry.error;
  const auto stream = Find(entry, handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if ((entry.context->flags & CU_CTX_SCHED_BLOCKING_SYNC) == 0) ++counts().spins;
  return WaitFor(entry, stream, stream->submitted);
}

CUresult cuStreamDestroy(CUstream handle) {
  Entry entry;
  const auto stream = Find(entry, handle);
  if (stream == nullptr) return entry.error ? entry.error : CUDA_ERROR_INVALID_HANDLE;
  stream->closing = true;
  entry.driver.streams.erase(handle);
  entry.driver.changed.notify_all();
  entry.lock.unlock();
  stream->thread.join();
  return entry.error;
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  if (const CUresult error = Injected(Call::kEventCreate)) return error;
  auto event = std::make_unique<CUevent_st>(CUevent_st{.context = entry.context, .flags = flags});
  *handle = event.get();
  entry.driver.events[*handle] = std::move(event);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto stream = Find(entry, handle);
  if (!Known(entry, event) || (handle != nullptr && stream == nullptr)) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  event->stream = stream;
  event->position = stream == nullptr ? 0 : stream->submitted;
  event->nanoseconds = stream == nullptr ? 0 : stream->nanoseconds;
  return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent began, CUevent ended) {
  const Entry entry;
  if (entry.error) return entry.error;
  for (CUevent event : {began, ended}) {
    if (!Known(entry, event) || event->stream == nullptr ||
        (event->flags & CU_EVENT_DISABLE_TIMING) != 0) {
      return CUDA_ERROR_INVALID_HANDLE;
    }
    if (event->stream->finished < event->position) return CUDA_ERROR_NOT_READY;
  }
  *milliseconds = static_cast<float>((ended->nanoseconds - began->nanoseconds) / 1e6);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  const Entry entry;  // Any thread may ask.
  if (!entry.driver.events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  if (event->stream == nullptr || event->stream->finished >= event->position) {
    return event->context->sticky;
  }
  ++counts().spins;
  return CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  Entry entry;
  if (entry.error) return entry.error;
  if (!Known(entry, event)) return CUDA_ERROR_INVALID_HANDLE;
  if (const CUresult error = Injected(Call::kEventSynchronize)) return error;
  if ((event->flags & CU_EVENT_BLOCKING_SYNC) == 0) ++counts().spins;
  const auto stream = event->stream;
  return stream == nullptr ? CUDA_SUCCESS : WaitFor(entry, stream, event->position);
}

CUresult cuEventDestroy(CUevent event) {
  const Entry entry;
  if (!Known(entry, event)) return entry.error ? entry.error : CUDA_ERROR_INVALID_HANDLE;
  entry.driver.events.erase(event);
  return entry.error;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvloft::stand_in
