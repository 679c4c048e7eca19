// Purges as a daemon adds them to a ledger.
#pragma once

#include <cstdint>

#include "server/core/purge_ledger.h"

namespace kvloft {

// The next purge of `scope` by `run`.
inline void AddPurge(PurgeLedger& ledger, PurgeScope scope, uint64_t run) {
  PurgeRecord purge{scope, run};
  while (ledger.Has(purge)) ++purge.count;
  ledger.Add({purge});
}

}  // namespace kvloft
