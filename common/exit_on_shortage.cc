#include "common/exit_on_shortage.h"

#include <cstdlib>
#include <exception>
#include <new>
#include <system_error>

#include "common/threads.h"

namespace kvloft {
namespace {

// OK unless the program is ending for a lack of threads or memory.
absl::Status UncaughtShortage() {
  try {
    if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
    return absl::OkStatus();
  } catch (const std::system_error& error) {
    return error.code() == std::errc::resource_unavailable_try_again ? OutOfThreads(error)
                                                                     : absl::OkStatus();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory; raise the memory limit or 'ulimit -v'");
  } catch (...) {
    return absl::OkStatus();
  }
}

}  // namespace

void ExitOnShortage(int (*report)(absl::Status)) {
  static const auto report_shortage = report;
  static const std::terminate_handler usual = std::set_terminate([] {
    if (const absl::Status shortage = UncaughtShortage(); !shortage.ok()) {
      std::_Exit(report_shortage(shortage));
    }
    usual();
  });
}

}  // namespace kvloft
