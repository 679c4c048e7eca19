// Whether other machines can reach a listener.
#pragma once

#include "common/address.h"

namespace kvloft {

bool ReachesBeyondLoopback(const Address& address);

}  // namespace kvloft
