// Formats each benchmark's results as a table for people, or as one line of JSON.
#pragma once

#include <string>
#include <vector>

#include "bench/comparison.h"
#include "bench/play.h"
#include "bench/replay.h"
#include "bench/restart.h"
#include "bench/shared.h"
#include "bench/simulate.h"

namespace kvloft::bench {

std::string Table(const ReplayResult& result);
std::string Json(const ReplayResult& result);
std::string Table(const RestartResult& result);
std::string Json(const RestartResult& result);
std::string Table(const SharedResult& result);
std::string Json(const SharedResult& result);
std::string Table(const SimulateResult& result);
std::string Json(const SimulateResult& result);
std::string Table(const PlayResult& result);
std::string Json(const PlayResult& result);
// The JSON is what `./dev bench` merges into its table.
std::string Table(const std::vector<Comparison>& rows);
std::string Json(const std::vector<Comparison>& rows);

}  // namespace kvloft::bench
