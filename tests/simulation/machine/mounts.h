// The simulated machines' mounts. Each drive is a volume that is mounted on its own folder, and all
// else lies on one root volume. The code under test sees them through statfs and the mount table.
#pragma once

#include <sys/vfs.h>

#include <string>

namespace kvloft::simulation {

// The file in the working folder that libc.cc opens in place of /proc/self/mountinfo.
inline constexpr char kMountTable[] = "mountinfo";

// Mounts the volume that was last unmounted from the folder, or else a new and empty one.
void Mount(const std::string& folder);
// Leaves the bare mount point. No process may be using the volume.
void Unmount(const std::string& folder);
// Destroys the volume, whether it is mounted or not.
void DestroyVolume(const std::string& folder);

// What libc.cc makes of statfs.
int DescribeVolume(const char* path, struct statfs* about);

}  // namespace kvloft::simulation
