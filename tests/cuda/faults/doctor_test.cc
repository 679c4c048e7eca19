#include <nlohmann/json.hpp>

#include "tests/cuda/support/child.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

using testing::HasSubstr;

class Doctor : public StandInTest {
 protected:
  void TearDown() override { EXPECT_TRUE(std::filesystem::is_empty(pools_.path())); }

  // Its standard output.
  std::string Run(int status, std::vector<std::string> flags,
                  std::vector<std::string> environment = {}) {
    flags.insert(flags.begin(), {"kvloft", "doctor", "--memory-path", pools_.path()});
    Child doctor(std::move(flags), std::move(environment));
    std::string output = doctor.ReadUntil('\0');
    EXPECT_EQ(doctor.Wait(), status) << output;
    return output;
  }
  nlohmann::json Report(int status, std::vector<std::string> environment = {}) {
    return nlohmann::json::parse(
        Run(status, {"--gpu", "--json", "--size", "4MiB"}, std::move(environment)));
  }

  const TempFolder pools_{"/dev/shm"};
};

TEST_F(Doctor, ReportsBandwidthForEachGpuUnderItsName) {
  nlohmann::json report = Report(0);
  EXPECT_EQ(report["ok"], true);
  ASSERT_EQ(report["gpus"].size(), stand_in::kGpus);
  for (nlohmann::json& gpu : report["gpus"]) {
    EXPECT_EQ(gpu["name"], stand_in::kGpuName);
    for (nlohmann::json row :
         {gpu["pinned_copy"], gpu["layouts"]["cross-layer"], gpu["layouts"]["per-layer"]}) {
      EXPECT_GT(row["to_gpu_bytes_per_second"], 0);
      EXPECT_GT(row["from_gpu_bytes_per_second"], 0);
    }
  }
  EXPECT_EQ(counts().handle_opens, 2 * stand_in::kGpus);
}

TEST_F(Doctor, PrintsATable) {
  EXPECT_THAT(Run(0, {"--gpu", "--size", "2MiB"}, {"CUDA_VISIBLE_DEVICES=1"}),
              testing::AllOf(HasSubstr(stand_in::kGpuName), HasSubstr("one contiguous pinned copy"),
                             HasSubstr("every byte of 24")));
}

TEST_F(Doctor, FindsOneWrongBit) {
  settings().corrupt = true;
  nlohmann::json report = Report(1, {"CUDA_VISIBLE_DEVICES=0"});
  EXPECT_EQ(report["ok"], false);
  EXPECT_THAT(report["gpus"][0]["error"].dump(), HasSubstr("came back wrong"));
}

TEST_F(Doctor, GoesOnAfterAGpuThatFails) {
  settings().fault = CUDA_ERROR_ECC_UNCORRECTABLE;
  nlohmann::json report = Report(1);
  EXPECT_THAT(report["gpus"][0]["error"].dump(), HasSubstr("CUDA_ERROR_ECC_UNCORRECTABLE"));
  EXPECT_EQ(report["gpus"][2]["ok"], true);
}

TEST_F(Doctor, SaysThatThereIsNoDriver) {
  // Where a driver is installed, it has no GPU to show.
  nlohmann::json report = Report(1, {"LD_LIBRARY_PATH=", "CUDA_VISIBLE_DEVICES="});
  EXPECT_THAT(report["error"].dump(),
              testing::ContainsRegex("no NVIDIA driver|CUDA_ERROR_NO_DEVICE|Toolkit's stub"));
}

TEST_F(Doctor, RefusesASizeWithoutSense) {
  for (const char* size : {"1KiB", "much", "1TiB"})
    EXPECT_EQ(Run(2, {"--gpu", "--size", size}), "");
}

TEST_F(Doctor, WithoutTheFlagDescribesTheMachineAndOpensNoHandle) {
  EXPECT_THAT(Run(1, {"--address", "unix://" + pools_ / "no-daemon"}),
              testing::AllOf(HasSubstr(pools_.path() + " has"), HasSubstr("io_uring"),
                             HasSubstr("driver for CUDA 13.0")));
  EXPECT_EQ(counts().handle_opens, 0);
}

}  // namespace
}  // namespace kvloft
