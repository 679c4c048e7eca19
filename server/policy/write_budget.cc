#include "server/policy/write_budget.h"

#include <algorithm>

namespace kvloft {
namespace {

constexpr absl::Duration kInitialAllowance = absl::Minutes(1);
constexpr absl::Duration kMaxAllowance = absl::Hours(6);

double Days(absl::Duration time) { return absl::FDivDuration(time, absl::Hours(24)); }

}  // namespace

WriteBudget::WriteBudget(uint64_t bytes_per_day, absl::Time now)
    : bytes_per_day_(static_cast<double>(bytes_per_day)),
      allowance_bytes_(bytes_per_day_ * Days(kInitialAllowance)),
      last_refill_(now) {}

bool WriteBudget::Spend(uint64_t request, uint64_t size_bytes, absl::Time now) {
  const double allowance_bytes = AllowanceBytes(now);
  const double left_bytes = allowance_bytes - static_cast<double>(size_bytes);
  const bool admitted = std::ranges::find(admitted_, request) != admitted_.end();
  if ((allowance_bytes <= 0 && !admitted) || left_bytes < -bytes_per_day_) return false;
  if (!admitted) admitted_[next_admitted_++ % admitted_.size()] = request;
  allowance_bytes_ = left_bytes;
  last_refill_ = now;
  return true;
}

void WriteBudget::SetAllowance(double allowance_bytes, absl::Time now) {
  allowance_bytes_ = std::max(allowance_bytes, -bytes_per_day_);
  last_refill_ = now;
}

double WriteBudget::AllowanceBytes(absl::Time now) const {
  return std::min(allowance_bytes_ + bytes_per_day_ * Days(now - last_refill_),
                  bytes_per_day_ * Days(kMaxAllowance));
}

}  // namespace kvloft
