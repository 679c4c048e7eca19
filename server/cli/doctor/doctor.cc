// `kvloft doctor`: checks this machine and a running daemon, or with --gpu tries each GPU.
#include <algorithm>
#include <array>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/address.h"
#include "common/cuda_driver.h"
#include "common/printable.h"
#include "common/scratch_file.h"
#include "common/size.h"
#include "common/status.h"
#include "server/cli/commands.h"
#include "server/cli/doctor/doctor_daemon.h"
#include "server/cli/doctor/doctor_finding.h"
#include "server/cli/doctor/doctor_gpu.h"

namespace kvloft {
namespace {

using OrderedJson = nlohmann::ordered_json;

// The names are indexed by Severity.
constexpr std::array kSeverityNames = {"ok", "warning", "problem"};

void PrintJson(const OrderedJson& json) {
  std::cout << json.dump(2, ' ', false, OrderedJson::error_handler_t::replace) << "\n";
}

std::vector<Finding> CheckDaemon(const DoctorArguments& arguments, const Config& config) {
  const bool named = arguments.address != DefaultSocketAddress();
  const auto socket = std::ranges::find_if(config.listen, &Address::is_unix);
  const std::string address =
      named || socket == config.listen.end() ? arguments.address : socket->target;
  const absl::StatusOr<client::Client> daemon =
      client::Client::Connect(address, {.timeout = arguments.timeout});
  // This is only a warning, because people often check a node before they start a daemon on it.
  if (absl::IsUnavailable(daemon.status()) && !named) {
    return {{"daemon", Severity::kWarning, "none answers at " + address,
             "start `kvloft serve`, or name the daemon with --address"}};
  }
  const absl::StatusOr<std::string> status = daemon.ok() ? daemon->StatusJson() : daemon.status();
  absl::StatusOr<std::vector<Finding>> findings = status.ok() ? Diagnose(*status) : status.status();
  if (findings.ok()) return *std::move(findings);
  return {{"daemon", Severity::kProblem, std::string(findings.status().message()),
           "check --address and the credentials, and see the daemon's log"}};
}

void PrintFinding(const Finding& finding) {
  std::cout << absl::StrFormat("%-8s %s: %s\n",
                               kSeverityNames[static_cast<size_t>(finding.severity)], finding.check,
                               Printable(finding.text));
  if (!finding.fix.empty()) std::cout << absl::StrFormat("%-8s fix: %s\n", "", finding.fix);
}

absl::Status CheckAll(const DoctorArguments& arguments, const Config& config) {
  std::vector<Finding> findings = CheckNode(config, arguments.timeout);
  for (Finding& finding : CheckDaemon(arguments, config)) findings.push_back(std::move(finding));
  const auto problems = std::ranges::count(findings, Severity::kProblem, &Finding::severity);
  OrderedJson report = {{"ok", problems == 0}};
  for (const Finding& finding : findings) {
    if (!arguments.json) PrintFinding(finding);
    report["findings"].push_back(
        {{"check", finding.check},
         {"severity", kSeverityNames[static_cast<size_t>(finding.severity)]},
         {"text", finding.text},
         {"fix", finding.fix}});
  }
  if (arguments.json) PrintJson(report);
  if (problems == 0) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("problems found: ", problems));
}

OrderedJson BandwidthJson(const Bandwidth& bandwidth) {
  return {{"to_gpu_bytes_per_second", bandwidth.to_gpu_bytes_per_second},
          {"from_gpu_bytes_per_second", bandwidth.from_gpu_bytes_per_second}};
}

OrderedJson TrialJson(const CudaDevice& device, const absl::StatusOr<GpuTrial>& trial) {
  OrderedJson json = {
      {"name", device.name}, {"uuid", FormatGpuUuid(device.uuid)}, {"ok", trial.ok()}};
  if (!trial.ok()) {
    json["error"] = std::string(trial.status().message());
    return json;
  }
  json["pinned_copy"] = BandwidthJson(trial->pinned_copy);
  for (const LayoutTrial& layout : trial->layouts) {
    OrderedJson& entry = json["layouts"][layout.name] = BandwidthJson(layout.bandwidth);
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

// An incomplete transfer reports only that a copy failed. This adds the cause, which is in the
// daemon's status.
absl::Status WithCause(const absl::Status& status, const client::Client& client) {
  const OrderedJson daemon = OrderedJson::parse(client.StatusJson().value_or(""), nullptr, false);
  const OrderedJson::json_pointer cause("/engines/0/last_error");
  const std::string text = daemon.is_object() ? daemon.value(cause, "") : "";
  if (text.empty()) return status;
  return {status.code(), absl::StrCat(status.message(), ": ", text)};
}

absl::Status TryEachGpu(const std::string& pool_folder, uint64_t size_bytes, bool json,
                        OrderedJson& report) {
  KVLOFT_ASSIGN_OR_RETURN(const CudaDriver* driver, CudaDriver::Load());
  report["cuda_version"] = FormatCudaVersion(driver->version);
  // The pool holds two rounds, so each round can evict an earlier one without waiting.
  KVLOFT_ASSIGN_OR_RETURN(const auto daemon, TrialDaemon::Start(pool_folder, 2 * size_bytes));
  std::vector<std::string> failures;
  for (const CudaDevice& device : driver->devices) {
    absl::StatusOr<GpuTrial> trial = TryGpu(*driver, device, daemon->client(), size_bytes);
    if (absl::IsAborted(trial.status())) trial = WithCause(trial.status(), daemon->client());
    report["gpus"].push_back(TrialJson(device, trial));
    if (!json) PrintTrial(device, trial);
    if (!trial.ok()) {
      failures.push_back(absl::StrCat(FormatGpuUuid(device.uuid), ": ", trial.status().message()));
    }
  }
  report["daemon_log"] = daemon->Log();
  if (failures.empty()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat(absl::StrJoin(failures, "\n"), "\nThe daemon's log:\n", daemon->Log()));
}

absl::Status CheckGpus(const DoctorArguments& arguments, const Config& config) {
  const absl::StatusOr<uint64_t> size = ParseSize(arguments.size);
  if (!size.ok() || *size < kTrialChunkBytes || *size > 64 * kGiB) {
    return InvalidArgument("--size is \"", arguments.size, "\"; give a size from 2MiB to 64GiB");
  }
  const uint64_t size_bytes = *size - *size % kTrialChunkBytes;
  OrderedJson report = {
      {"ok", false}, {"transfer_bytes", size_bytes}, {"gpus", OrderedJson::array()}};
  const absl::Status status =
      TryEachGpu(NearestExisting(config.memory_path), size_bytes, arguments.json, report);
  report["ok"] = status.ok();
  if (!status.ok()) report["error"] = std::string(status.message());
  if (arguments.json) PrintJson(report);
  // A failed trial must not get the exit status of bad usage, whatever its cause.
  return status.ok() ? status : absl::InternalError(status.message());
}

}  // namespace

absl::Status RunDoctor(const DoctorArguments& arguments) {
  KVLOFT_ASSIGN_OR_RETURN(const Config config, ReadConfig(arguments.config));
  return arguments.gpu ? CheckGpus(arguments, config) : CheckAll(arguments, config);
}

}  // namespace kvloft
