// Chooses the driver for a test process, and for the processes that it starts.
#pragma once

#include <memory>
#include <string>

#include "common/cuda_buffer.h"
#include "common/cuda_driver.h"
#include "tests/cuda/stand_in/controls.h"
#include "tests/support/testing.h"

namespace kvloft {

// $KVLOFT_BIN_DIR, or else the build's.
std::string BinFolder();

// Runs on the real driver wherever that finds a GPU, and on the stand-in otherwise. A process can
// load only one driver, so these and StandInTests belong in different binaries.
class CudaTest : public testing::Test {
 protected:
  CudaTest() : CudaTest(/*always_stand_in=*/false) {}
  explicit CudaTest(bool always_stand_in);

  // Leaves its GPU's context current.
  std::unique_ptr<CudaBuffer> Allocate(uint64_t size_bytes, int ordinal = 0) const {
    return Must(CudaBuffer::Allocate(cuda_, cuda_.devices.at(ordinal), size_bytes));
  }

  const CudaDriver& cuda_;
};

// Runs on the stand-in, which starts each test with no settings and no counts.
class StandInTest : public CudaTest {
 protected:
  // Streams run nothing for as long as it exists.
  class Pause {
   public:
    Pause() { settings().paused = true; }
    ~Pause() { End(); }
    void End() { settings().paused = false; }
  };

  StandInTest();

  static stand_in::Settings& settings();
  static stand_in::Counts& counts();
  static void Inject(stand_in::Call call, CUresult error, int skip = 0, int times = 1);
};

}  // namespace kvloft
