// Three nodes and a shared tier as they are now: their settings, storage, network and clocks. Only
// the director changes them.
#pragma once

#include <array>
#include <bitset>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/simulation/daemon.h"
#include "tests/simulation/machine/scheduler.h"
#include "tests/simulation/machine/storage.h"
#include "tests/simulation/model.h"

namespace kvloft::simulation {

inline constexpr size_t kNodes = kMachines;
using Nodes = std::bitset<kNodes>;

// Where a node may keep chunks. All but the last are its own.
enum PlaceName : uint8_t { kPool, kFirstDrive, kSecondDrive, kSharedTier, kPlaces };
using Places = std::bitset<kPlaces>;
inline constexpr std::array kOwnPlaces = {kPool, kFirstDrive, kSecondDrive};
inline constexpr std::array kDrivePlaces = {kFirstDrive, kSecondDrive};
inline Places Only(PlaceName place) { return Places().set(place); }

inline constexpr absl::Duration kMostClockError = absl::Hours(48);
inline constexpr char kSharedLocation[] = "s3://fleet";

struct Node {
  bool up() const { return serving && IsAlive(process); }
  // The places that its daemon opens.
  Places present() const { return configured & ~unmounted; }
  Places reachable() const { return cut_from_shared ? present().reset(kSharedTier) : present(); }

  std::string address() const { return absl::StrCat("node", index, ":7464"); }
  std::string LocationOf(PlaceName place) const {
    if (place == kSharedTier) return kSharedLocation;
    const std::string folder = place == kPool ? absl::StrCat("pool", index)
                                              : absl::StrCat(kDrives, "/", index, "-", place);
    return std::filesystem::absolute(folder);
  }

  size_t index = 0;

  // These change only while its daemon is down.
  Places configured = Only(kPool);
  Nodes peers;
  bool one_disk_tier = false;  // For both drives.
  Places owned = Only(kPool);  // It may have left some of them out of its settings.
  Places unmounted;

  bool small_pool = false;  // It evicts. Other pools and all drives have room for every prompt.
  Places retired;           // In this run of its daemon.
  Places replaced;          // Where a former drive may still be waited for.
  bool cut_from_shared = false;
  bool cut_from_peers = false;
  absl::Duration clock_error;
  // The uptimes at which its clock was last set, and from which its daemon had seen it right
  // before.
  absl::Duration clock_set_at;
  absl::Duration clock_right_from;

  ProcessId process = 0;
  Daemon* daemon = nullptr;  // A killed one is never destroyed.
  bool serving = false;
  std::vector<ThreadId> calls;  // Of its clients and peers.
};

// A chain of chunks that shares no key with another.
struct Prompt {
  static constexpr uint32_t kMostChunks = 3;
  static constexpr size_t kChunkBytes = 4096;

  ChunkName NameAt(uint32_t position) const { return {space, 0, index * kMostChunks + position}; }

  uint32_t index = 0;
  Space space;
  uint32_t chunks = 0;
};

struct Fleet {
  static constexpr size_t kMostPrompts = 16;

  // Whether `from` lists `to`, and would get an answer.
  bool Reaches(const Node& from, const Node& to) const {
    return from.peers[to.index] && to.up() && !from.cut_from_peers && !to.cut_from_peers;
  }

  std::array<Node, kNodes> nodes;
  Policy policy = Policy::kAdaptive;
  Ttls ttl;
  bool small_shared_tier = false;  // It evicts.
  std::vector<Prompt> prompts;     // Those that have been stored.
  bool damaged = false;            // Bits have flipped in a pool, or a node has lost power.
  // Since the last calm, a daemon has ended or the network has changed.
  bool disturbed = false;
};

}  // namespace kvloft::simulation
