#include "tests/cuda/support/test_driver.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "absl/strings/str_cat.h"

namespace kvloft {
namespace {

stand_in::Controls* controls = nullptr;

void Prepend(const char* variable, const std::string& entry) {
  const char* rest = std::getenv(variable);
  setenv(variable, (rest == nullptr ? entry : entry + ":" + rest).c_str(), 1);
}

// Asks in a child, because the answer would stay with this process.
bool DriverFindsGpu() {
  const pid_t child = fork();
  if (child == 0) _exit(CudaDriver::Load().ok() ? 0 : 1);
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0;
}

void ShareControls() {
  static const UniqueFd file = Must(CreateSealedMemory("controls", sizeof(stand_in::Controls)));
  static const Mapping mapping = Must(Mapping::OfFile(file.get(), sizeof(stand_in::Controls)));
  controls = reinterpret_cast<stand_in::Controls*>(mapping.data());
  setenv(stand_in::kControlsVariable, absl::StrCat("/proc/", getpid(), "/fd/", file.get()).c_str(),
         1);
}

void UseStandIn() {
  unsetenv("CUDA_VISIBLE_DEVICES");
  const std::string folder = BinFolder() + "/cuda-stand-in";
  Prepend("LD_LIBRARY_PATH", folder);
  // This process read that variable at its start, but dlopen prefers a library that is loaded.
  if (dlopen((folder + "/libcuda.so.1").c_str(), RTLD_NOW) == nullptr) {
    throw std::runtime_error(dlerror());
  }
}

const CudaDriver& Choose(bool always_stand_in) {
  ShareControls();  // The driver that is found may be the stand-in too.
  if (always_stand_in || !DriverFindsGpu()) UseStandIn();
  const CudaDriver& cuda = *Must(CudaDriver::Load());
  std::cout << "CUDA " << FormatCudaVersion(cuda.version) << " on " << cuda.devices[0].name << "\n";
  return cuda;
}

const CudaDriver& Chosen(bool always_stand_in) {
  static const CudaDriver& cuda = Choose(always_stand_in);
  return cuda;
}

}  // namespace

std::string BinFolder() {
  const char* folder = std::getenv("KVLOFT_BIN_DIR");
  return folder != nullptr && *folder != '\0' ? folder : KVLOFT_BIN_DIR;
}

CudaTest::CudaTest(bool always_stand_in) : cuda_(Chosen(always_stand_in)) {}

StandInTest::StandInTest() : CudaTest(/*always_stand_in=*/true) {
  std::construct_at(&settings());
  std::construct_at(&counts());
}

stand_in::Settings& StandInTest::settings() { return controls->settings; }

stand_in::Counts& StandInTest::counts() { return controls->counts; }

void StandInTest::Inject(stand_in::Call call, CUresult error, int skip, int times) {
  stand_in::Failure& failure = settings().failures.at(static_cast<size_t>(call));
  failure.error = error;
  failure.skip = skip;
  failure.times = times;
}

}  // namespace kvloft
