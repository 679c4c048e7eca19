// kill -9 on the real daemon under load, round after round. $KVLOFT_CRASH_ROUNDS says how many.

#include <atomic>
#include <future>
#include <iostream>
#include <optional>
#include <random>

#include "absl/time/clock.h"
#include "common/status.h"
#include "tests/endurance/conversation.h"
#include "tests/support/daemon_process.h"

namespace kvloft {
namespace {

constexpr int kEngines = 4;
constexpr uint32_t kMaxChunks = 12;
constexpr uint64_t kMaxRequestsOfRound = 80;
// One daemon's files see so many kills. All that they can be given fits a roomy disk.
constexpr int kRoundsOfSeries = 25;

struct Tally {
  std::atomic<uint64_t> rounds = 0;
  std::atomic<uint64_t> requests = 0;
  std::atomic<uint64_t> loaded_chunks = 0;
  std::atomic<uint64_t> drained_chunks = 0;
  absl::Duration longest_release;  // From a kill until every engine has its calls back.
};

// The pool is always short of room. A roomy disk evicts nothing, so all that is drained must be
// served. A tight one evicts all the time, and there a lease marks what cannot have been evicted.
class Series {
 public:
  Series(bool roomy, uint32_t seed, Tally& tally)
      : roomy_(roomy),
        tally_(tally),
        random_(seed),
        daemon_({.memory = "2MiB", .disk = roomy ? "1GiB" : "6MiB"}) {
    for (int i = 0; i < kEngines; ++i) {
      engines_.push_back(
          {Must(Engine::Connect(daemon_.address(), i % 2 ? 16384 : 40000, kMaxChunks)),
           std::mt19937(random_())});
    }
  }

  void PlayRound() {
    requests_left_ = 1 + random_() % kMaxRequestsOfRound;
    std::vector<std::future<absl::Status>> ends;
    ends.reserve(engines_.size());
    for (Player& player : engines_) {
      ends.push_back(std::async(std::launch::async, [this, &player] { return Play(player); }));
    }
    for (auto& end : ends) {
      if (end.wait_for(std::chrono::minutes(2)) != std::future_status::ready) {
        std::cerr << "A client hangs. The daemon's log:\n" << daemon_.Log();
        std::abort();
      }
      const absl::Status status = end.get();
      EXPECT_TRUE(absl::IsUnavailable(status)) << status;
    }
    ASSERT_LE(requests_left_, 0) << "the engines failed before the kill";
    tally_.longest_release = std::max(tally_.longest_release, absl::Now() - killed_at_);
    daemon_.KillAndRestart();
    for (Player& player : engines_) {
      ASSERT_TRUE(Eventually([&] { return player.engine.client().StatusJson().ok(); }));
      ExpectServed(player.engine, player.drained);
      for (const Conversation& promised : std::exchange(player.drained, {})) {
        tally_.drained_chunks += promised.chunks;
        if (roomy_) player.drained_before.push_back(promised);
      }
      player.undrained.clear();  // A drain covers only the stores of its own daemon.
      player.lease.reset();
    }
    ++tally_.rounds;
  }

  // Once more, after all the later kills.
  void ExpectAllServed() {
    for (const Player& player : engines_) ExpectServed(player.engine, player.drained_before);
  }

 private:
  struct Player {
    Engine engine;
    std::mt19937 random;
    std::vector<Conversation> undrained;
    std::vector<Conversation> drained;
    std::vector<Conversation> drained_before;  // In earlier rounds.
    std::optional<client::Hit> lease;
  };

  static void ExpectServed(const Engine& engine, const std::vector<Conversation>& drained) {
    for (const Conversation& promised : drained) {
      EXPECT_EQ(Must(engine.Restore(promised)), promised.chunks)
          << "conversation " << promised.number << " was drained and not evicted";
    }
  }

  // Until a call fails.
  absl::Status Play(Player& player) {
    while (true) {
      ++tally_.requests;
      KVLOFT_RETURN_IF_ERROR(--requests_left_ == 0 ? StoreAndKill(player) : Request(player));
    }
  }

  absl::Status StoreAndKill(Player& player) {
    client::Transfer store = player.engine.Store(NewConversation(player));
    absl::SleepFor(absl::Microseconds(player.random() % 2000));
    killed_at_ = absl::Now();
    kill(daemon_.pid(), SIGKILL);
    return store.Wait().status();
  }

  absl::Status Request(Player& player) {
    const Engine& engine = player.engine;
    // Past the kill's turn nothing new is stored, which bounds what a roomy disk must hold.
    const uint32_t choice = requests_left_ < 0 ? 9 : player.random() % 10;
    if (choice < 4) {
      const Conversation fresh = NewConversation(player);
      KVLOFT_ASSIGN_OR_RETURN(const uint32_t taken,
                              choice == 0 ? engine.Put(fresh) : engine.Store(fresh).Wait());
      player.undrained.push_back({fresh.number, taken});
      return player.random() % 2 == 0 ? Drain(player) : absl::OkStatus();
    }
    if (choice == 4) {
      client::Transfer store = engine.Store(NewConversation(player));
      absl::SleepFor(absl::Microseconds(player.random() % 500));
      store.Cancel();
      const absl::Status status = store.Wait().status();
      engine.Scribble();
      return absl::IsCancelled(status) ? absl::OkStatus() : status;
    }
    // Mostly a recent one, which a kill may have cut short.
    const uint64_t newest = conversations_;
    const uint64_t age = player.random() % (choice == 5 ? 1000 : 40) % (newest + 1);
    const Conversation earlier{newest - age, kMaxChunks};
    KVLOFT_ASSIGN_OR_RETURN(const uint32_t arrived,
                            choice == 6 ? engine.Get(earlier) : engine.Restore(earlier));
    tally_.loaded_chunks += arrived;
    return absl::OkStatus();
  }

  Conversation NewConversation(Player& player) {
    return {++conversations_, static_cast<uint32_t>(1 + player.random() % kMaxChunks)};
  }

  // The pool may have evicted a chunk before its write, so a lookup says what the drain left.
  absl::Status Drain(Player& player) {
    const std::vector<Conversation> stored = std::exchange(player.undrained, {});
    KVLOFT_RETURN_IF_ERROR(player.engine.client().Drain());
    // Loading one leased conversation after the restart could evict another.
    if (!roomy_ && (&player != &engines_.front() || player.lease)) return absl::OkStatus();
    for (const Conversation& conversation : stored) {
      if (conversation.chunks == 0) continue;
      KVLOFT_ASSIGN_OR_RETURN(client::Hit hit, player.engine.cache().Lookup(conversation.Keys()));
      if (hit.count() == 0) continue;
      player.drained.push_back({conversation.number, hit.count()});
      if (roomy_) continue;
      player.lease = std::move(hit);
      break;
    }
    return absl::OkStatus();
  }

  const bool roomy_;
  Tally& tally_;
  std::mt19937 random_;
  DaemonProcess daemon_;
  std::vector<Player> engines_;
  std::atomic<int64_t> requests_left_ = 0;
  std::atomic<uint64_t> conversations_ = 0;
  absl::Time killed_at_;
};

TEST(Crashes, LoseNothingDrainedAndGiveNoWrongByteAndNoHang) {
  const char* wanted = std::getenv("KVLOFT_CRASH_ROUNDS");
  const uint64_t rounds = wanted != nullptr ? std::stoul(wanted) : 12;
  const uint64_t rounds_of_series = std::min<uint64_t>(kRoundsOfSeries, (rounds + 1) / 2);
  Tally tally;
  for (uint32_t number = 0; tally.rounds < rounds && !HasFailure(); ++number) {
    Series series(number % 2 == 0, number, tally);
    for (uint64_t i = 0; i < rounds_of_series && tally.rounds < rounds && !HasFailure(); ++i) {
      series.PlayRound();
    }
    series.ExpectAllServed();
  }
  std::cout << tally.rounds << " kills during " << tally.requests << " requests\n"
            << tally.loaded_chunks << " chunks were loaded under load, and " << tally.drained_chunks
            << " drained ones after a kill\n"
            << "Every client had its calls back within " << tally.longest_release << " of a kill\n";
  EXPECT_GT(tally.loaded_chunks, 5 * rounds);
  EXPECT_GT(tally.drained_chunks, 5 * rounds);
}

}  // namespace
}  // namespace kvloft
