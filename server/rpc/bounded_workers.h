// Threads for calls that may wait, with a limit on how many are taken on. Any thread may post.
#pragma once

#include <atomic>
#include <string>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "common/workers.h"

namespace kvloft {

class BoundedWorkers {
 public:
  static constexpr int kMaxTasks = 1024;

  // `what` names the tasks in an error, in the plural.
  BoundedWorkers(const std::string& name, int threads, std::string what)
      : what_(std::move(what)), workers_(name, threads) {}

  // Runs `task` once: on a worker with OK, or here and now with the reason for refusing it.
  void Post(absl::AnyInvocable<void(const absl::Status&)> task) {
    if (++tasks_ > kMaxTasks) {
      --tasks_;
      return task(absl::ResourceExhaustedError(
          absl::StrCat(kMaxTasks, " ", what_, " are under way already; try again")));
    }
    workers_.Post([this, task = std::move(task)]() mutable {
      task(absl::OkStatus());
      --tasks_;
    });
  }

 private:
  const std::string what_;
  std::atomic<int> tasks_ = 0;
  Workers workers_;
};

}  // namespace kvloft
