// Formats the figures of a plan as tables, which the terminal and the HTML page both show.
#pragma once

#include <string>
#include <vector>

#include "planner/report.h"

namespace kvloft::plan {

inline constexpr char kMeasured[] = "measured";
inline constexpr char kGiven[] = "given";
inline constexpr char kPredicted[] = "predicted";

struct Table {
  std::string title;
  // The first row is the header. The last cell of each row says where its figures come from.
  std::vector<std::vector<std::string>> rows;
};

std::vector<Table> TablesOf(const Plan& plan);

std::string FormatSeconds(double seconds);
std::string FormatShare(double share);

}  // namespace kvloft::plan
