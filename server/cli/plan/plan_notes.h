// What the reader of a plan must know to trust its figures.
#pragma once

#include <string>
#include <vector>

#include "planner/report.h"
#include "server/cli/plan/plan_options.h"
#include "server/config/settings.h"

namespace kvloft {

// `given` is what `options` were read from.
std::vector<std::string> NotesOn(const plan::Plan& plan, const PlanOptions& options,
                                 const std::vector<Setting>& given);

}  // namespace kvloft
