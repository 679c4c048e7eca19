// An engine for tests to open, and to kill.
//
//   cuda_test_engine ORDINAL SIZE_BYTES [ADDRESS]
//
// Allocates GPU memory and fills it with a pattern. Given a daemon's address, it also registers the
// memory and starts storing it in chunks of 1 MiB. Then it prints the IPC handle and sleeps.
#include <unistd.h>

#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "client/cpp/client.h"
#include "common/cuda_buffer.h"
#include "common/size.h"
#include "common/status.h"
#include "tests/cuda/support/pattern.h"

namespace kvloft {
namespace {

[[noreturn]] void AnnounceAndSleep(const CudaBuffer& buffer) {
  std::cout << absl::BytesToHexString({buffer.handle().data(), buffer.handle().size()}) << "\n"
            << std::flush;
  while (true) pause();
}

absl::Status Run(int ordinal, uint64_t size_bytes, const char* address) {
  KVLOFT_ASSIGN_OR_RETURN(const CudaDriver* cuda, CudaDriver::Load());
  const CudaDevice& device = cuda->devices.at(ordinal);
  KVLOFT_ASSIGN_OR_RETURN(const auto buffer, CudaBuffer::Allocate(*cuda, device, size_bytes));
  std::string pattern = Pattern(kEngineSeed, size_bytes);
  KVLOFT_RETURN_IF_ERROR(buffer->Write(BytesOf(pattern)));
  if (address == nullptr) AnnounceAndSleep(*buffer);

  const uint32_t chunks = size_bytes / kMiB;
  KVLOFT_ASSIGN_OR_RETURN(const auto client,
                          client::Client::Connect(address, {.timeout = absl::Seconds(60)}));
  KVLOFT_ASSIGN_OR_RETURN(const auto cache, client.Open("engine", kMiB, 1));
  const client::Layout layout{1, chunks, {{.block_stride_bytes = kMiB, .size_bytes = kMiB}}};
  const client::CudaRegion region{buffer->handle(), device.uuid.bytes, 0, size_bytes};
  KVLOFT_ASSIGN_OR_RETURN(const auto memory, cache.Register({region}, {layout}));
  std::vector<int32_t> blocks(chunks);
  std::iota(blocks.begin(), blocks.end(), 0);
  const auto store = cache.Store(cache.Keys(std::vector<uint32_t>(chunks)), memory, {blocks});
  AnnounceAndSleep(*buffer);
}

}  // namespace
}  // namespace kvloft

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  std::cerr << kvloft::Run(std::stoi(argv[1]), std::stoull(argv[2]), argv[3]) << "\n";
  return 1;
}
