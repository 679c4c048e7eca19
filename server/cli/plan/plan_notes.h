// Writes a plan's notes: the caveats that a reader needs in order to trust its figures.
#pragma once

#include <string>
#include <vector>

#include "planner/report.h"
#include "server/cli/plan/plan_options.h"
#include "server/config/settings.h"

namespace kvloft {

// `given` holds the settings from which `options` was read.
std::vector<std::string> NotesOn(const plan::Plan& plan, const PlanOptions& options,
                                 const std::vector<Setting>& given);

}  // namespace kvloft
