#include "server/cli/doctor.h"

#include <linux/io_uring.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cstring>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/cuda_driver.h"
#include "common/size.h"
#include "common/status.h"
#include "common/unique_fd.h"
#include "server/cli/doctor_daemon.h"
#include "server/cli/doctor_gpu.h"

namespace kvloft {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

struct DoctorOptions {
  bool gpu = false;
  bool json = false;
  std::string size = "256MiB";
  std::string memory_path = "/dev/shm";
};

void PrintJson(const Json& json) {
  std::cout << json.dump(2, ' ', false, Json::error_handler_t::replace) << "\n";
}

std::string DescribeRoom(const std::string& path) {
  struct statvfs room{};
  if (statvfs(path.c_str(), &room) != 0) return absl::StrCat(path, ": ", std::strerror(errno));
  return absl::StrCat(path, " has ", FormatSize(room.f_bavail * room.f_frsize), " free");
}

std::string DescribeIoUring() {
  io_uring_params params{};
  const UniqueFd ring(static_cast<int>(syscall(SYS_io_uring_setup, 1, &params)));
  if (ring.valid()) return "available";
  return absl::StrCat("not available (", std::strerror(errno), "); disk tiers will use threads");
}

std::string DescribeCuda() {
  const absl::StatusOr<const CudaDriver*> driver = CudaDriver::Load();
  if (!driver.ok()) return std::string(driver.status().message());
  const auto name = [](std::string* out, const CudaDevice& device) { out->append(device.name); };
  return absl::StrCat("driver for CUDA ", FormatCudaVersion((*driver)->version), " with ",
                      absl::StrJoin((*driver)->devices, ", ", name));
}

int DescribeMachine(const DoctorOptions& options) {
  const Json facts = {{"pool", DescribeRoom(options.memory_path)},
                      {"io_uring", DescribeIoUring()},
                      {"cuda", DescribeCuda()}};
  if (options.json) {
    PrintJson(facts);
    return 0;
  }
  for (const auto& fact : facts.items()) {
    std::cout << absl::StrFormat("%-10s%s\n", fact.key(), fact.value().get<std::string>());
  }
  std::cout << "\nNo data was moved. `kvloft doctor --gpu` tests each GPU, and `kvloft serve "
               "--check` a configuration.\n";
  return 0;
}

Json BandwidthJson(const Bandwidth& bandwidth) {
  return {{"to_gpu_bytes_per_second", bandwidth.to_gpu_bytes_per_second},
          {"from_gpu_bytes_per_second", bandwidth.from_gpu_bytes_per_second}};
}

Json TrialJson(const CudaDevice& device, const absl::StatusOr<GpuTrial>& trial) {
  Json json = {{"name", device.name}, {"uuid", FormatGpuUuid(device.uuid)}, {"ok", trial.ok()}};
  if (!trial.ok()) {
    json["error"] = std::string(trial.status().message());
    return json;
  }
  json["pinned_copy"] = BandwidthJson(trial->pinned_copy);
  for (const LayoutTrial& layout : trial->layouts) {
    Json& entry = json["layouts"][layout.name] = BandwidthJson(layout.bandwidth);
    entry["piece_bytes"] = layout.piece_bytes;
    entry["checked_bytes"] = layout.checked_bytes;
  }
  return json;
}

void PrintTrial(const CudaDevice& device, const absl::StatusOr<GpuTrial>& trial) {
  std::cout << device.name << " (" << FormatGpuUuid(device.uuid) << ")\n";
  if (!trial.ok()) {
    std::cout << "  failed\n\n" << std::flush;
    return;
  }
  const auto print_row = [](const std::string& name, const Bandwidth& bandwidth) {
    std::cout << absl::StrFormat("  %-42s%7.1f GB/s%7.1f GB/s\n", name,
                                 bandwidth.to_gpu_bytes_per_second / 1e9,
                                 bandwidth.from_gpu_bytes_per_second / 1e9);
  };
  std::cout << absl::StrFormat("  %-42s%12s%12s\n", "", "to GPU", "from GPU");
  print_row("one contiguous pinned copy", trial->pinned_copy);
  uint64_t checked_bytes = 0;
  for (const LayoutTrial& layout : trial->layouts) {
    print_row(
        absl::StrCat("kvloft, ", layout.name, ", ", FormatSize(layout.piece_bytes), " pieces"),
        layout.bandwidth);
    checked_bytes += layout.checked_bytes;
  }
  std::cout << "  every byte of " << FormatSize(checked_bytes) << " came back exactly\n\n"
            << std::flush;
}

// A transfer that falls short says only that a copy failed. The daemon's status has the cause.
absl::Status WithCause(const absl::Status& status, const client::Client& client) {
  const Json daemon = Json::parse(client.StatusJson().value_or(""), nullptr, false);
  const Json::json_pointer cause("/engines/0/last_error");
  const std::string text = daemon.is_object() ? daemon.value(cause, "") : "";
  if (text.empty()) return status;
  return {status.code(), absl::StrCat(status.message(), ": ", text)};
}

absl::Status TryEachGpu(const DoctorOptions& options, uint64_t size_bytes, Json& report) {
  KVLOFT_ASSIGN_OR_RETURN(const CudaDriver* driver, CudaDriver::Load());
  report["cuda_version"] = FormatCudaVersion(driver->version);
  // Each round evicts an earlier one, and never has to wait for that.
  KVLOFT_ASSIGN_OR_RETURN(const auto daemon,
                          TrialDaemon::Start(options.memory_path, 2 * size_bytes));
  std::vector<std::string> failures;
  for (const CudaDevice& device : driver->devices) {
    absl::StatusOr<GpuTrial> trial = TryGpu(*driver, device, daemon->client(), size_bytes);
    if (absl::IsAborted(trial.status())) trial = WithCause(trial.status(), daemon->client());
    report["gpus"].push_back(TrialJson(device, trial));
    if (!options.json) PrintTrial(device, trial);
    if (!trial.ok()) {
      failures.push_back(absl::StrCat(FormatGpuUuid(device.uuid), ": ", trial.status().message()));
    }
  }
  report["daemon_log"] = daemon->Log();
  if (failures.empty()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat(absl::StrJoin(failures, "\n"), "\nThe daemon's log:\n", daemon->Log()));
}

int CheckGpus(const DoctorOptions& options) {
  const absl::StatusOr<uint64_t> size = ParseSize(options.size);
  if (!size.ok() || *size < kTrialChunkBytes || *size > 64 * kGiB) {
    std::cerr << "kvloft: --size is \"" << options.size << "\"; give a size from 2MiB to 64GiB\n";
    return kBadUsage;
  }
  const uint64_t size_bytes = *size - *size % kTrialChunkBytes;
  Json report = {{"ok", false}, {"transfer_bytes", size_bytes}, {"gpus", Json::array()}};
  const absl::Status status = TryEachGpu(options, size_bytes, report);
  report["ok"] = status.ok();
  if (!status.ok()) {
    report["error"] = std::string(status.message());
    std::cerr << "kvloft: " << status.message() << "\n";
  }
  if (options.json) PrintJson(report);
  return status.ok() ? 0 : kFailure;
}

}  // namespace

void AddDoctorCommand(CLI::App& app, std::function<int()>& run) {
  const auto options = std::make_shared<DoctorOptions>();
  CLI::App* doctor = app.add_subcommand("doctor", "Check what this machine offers the daemon");
  CLI::Option* gpu = doctor->add_flag(
      "--gpu", options->gpu,
      "Start a daemon, send data through it and back on each GPU, and report the bandwidth");
  doctor->add_flag("--json", options->json, "Print JSON");
  doctor->add_option("--size", options->size, "How much each transfer moves; the pool is twice it")
      ->type_name("SIZE")
      ->capture_default_str()
      ->needs(gpu);
  doctor->add_option("--memory-path", options->memory_path, "An existing folder on tmpfs")
      ->type_name("FOLDER")
      ->capture_default_str();
  doctor->callback([options, &run] {
    run = [options] { return options->gpu ? CheckGpus(*options) : DescribeMachine(*options); };
  });
}

}  // namespace kvloft
