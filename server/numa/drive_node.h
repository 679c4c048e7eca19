// Finds, in sysfs, the NUMA node to which a drive is attached. Any thread may call it.
#pragma once

#include <sys/types.h>

#include <string>

namespace kvloft {

// Returns kUnknownNode for a virtual device, and for one made of drives on several nodes.
int NodeOfBlockDevice(dev_t device, const std::string& sysfs = "/sys");
// Returns the node of the device that holds the file.
int NodeOfFile(const std::string& path);

}  // namespace kvloft
