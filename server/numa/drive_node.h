// Finds in sysfs the NUMA node that a drive hangs on. Any thread may call it.
#pragma once

#include <sys/types.h>

#include <string>

namespace kvloft {

// kUnknownNode for a virtual device, and for one made of drives on several nodes.
int NodeOfBlockDevice(dev_t device, const std::string& sysfs = "/sys");
// Of the device that holds the file.
int NodeOfFile(const std::string& path);

}  // namespace kvloft
