// A seed with three daemons. The director runs on the real thread. In each scene it sets clients to
// work on the daemons, and meanwhile makes one thing happen to the fleet. Some scenes end in a
// calm, which gives news the time to travel, and after which every daemon is checked.
#pragma once

namespace kvloft::simulation {

// Plays the seed that the dice have been given, in an empty working folder.
void PlayFleet();

}  // namespace kvloft::simulation
