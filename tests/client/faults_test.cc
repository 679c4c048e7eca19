// The client against a daemon that is killed, restarted and frozen.
#include <atomic>
#include <functional>
#include <optional>
#include <thread>

#include "tests/client/fixture.h"

namespace kvloft::client {
namespace {

using absl::StatusCode;

class RestartTest : public ClientFixture {
 protected:
  RestartTest() : ClientFixture({.disk = "64MiB"}) {
    EXPECT_EQ(Must(StoreChain(cache_, buffer_, keys_).Wait()), 8);
    EXPECT_OK(client_.Drain());
  }
};

TEST_F(RestartTest, TheVeryNextCallWorksWhicheverItIs) {
  const std::vector<std::function<void()>> calls = {
      [&] { EXPECT_EQ(LoadChain(cache_, buffer_, keys_), 8); },
      [&] { EXPECT_EQ(Must(StoreChain(cache_, buffer_, Chain("new", 3)).Wait()), 3); },
      [&] { EXPECT_EQ(Must(cache_.Get(keys_)).size(), 8); },
      [&] { EXPECT_EQ(Must(cache_.Put(Chain("put", 1), {Content(keys_[0])})), 1); },
      [&] { EXPECT_OK(cache_.CreateHostBuffer(1)); },
      [&] { EXPECT_OK(client_.Open("other", kChunkBytes, 4)); },
      [&] { EXPECT_OK(client_.Drain()); },
      [&] { EXPECT_OK(client_.StatusJson()); }};
  for (const std::function<void()>& call : calls) {
    daemon_.KillAndRestart();
    call();
  }
}

TEST_F(RestartTest, CallsThatFailedDuringTheOutageLeaveNoBackoffBehind) {
  const Client bystander = Connect();
  daemon_.Kill();
  for (int i = 0; i < 5; ++i) {
    EXPECT_TRUE(Fails(bystander.StatusJson(), StatusCode::kUnavailable, daemon_.address()));
    EXPECT_TRUE(Fails(cache_.Lookup(keys_), StatusCode::kUnavailable, "kvloft serve"));
    EXPECT_TRUE(Fails(StoreChain(cache_, buffer_, keys_).Wait(), StatusCode::kUnavailable, ""));
  }
  daemon_.Start();
  EXPECT_EQ(LoadChain(cache_, buffer_, keys_), 8);
  EXPECT_OK(bystander.StatusJson());
}

TEST_F(RestartTest, ACleanStopIsSurvivedToo) {
  EXPECT_EQ(daemon_.Terminate(), 0);
  daemon_.Start();
  EXPECT_EQ(LoadChain(cache_, buffer_, keys_), 8);
}

TEST_F(RestartTest, ALeaseFromBeforeDeliversNothing) {
  const Hit hit = Must(cache_.Lookup(keys_));
  daemon_.KillAndRestart();
  EXPECT_EQ(Must(hit.Load(buffer_, {Ids(0, 8)}).Wait()), 0);
}

TEST_F(RestartTest, BusyThreadsGetExactBytesOrAnErrorThroughout) {
  constexpr int kThreads = 3;
  std::array<std::atomic<int>, kThreads> hits{};
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    threads[thread] = std::jthread(
        [&, thread, buffer = Must(cache_.CreateHostBuffer(8))](const std::stop_token& stop) {
          while (!stop.stop_requested()) {
            try {
              hits[thread] += LoadChain(cache_, buffer, keys_) == 8;
            } catch (const std::runtime_error& error) {
              EXPECT_THAT(error.what(), testing::ContainsRegex("^(UNAVAILABLE|ABORTED)"));
            }
          }
        });
  }
  for (int restart = 0; restart < 3; ++restart) {
    daemon_.KillAndRestart();
    for (std::atomic<int>& count : hits) {
      const int before = count;
      EXPECT_TRUE(Eventually([&] { return count > before + 2; }));
    }
  }
}

using ForgetfulDaemonTest = ClientFixture;

TEST_F(ForgetfulDaemonTest, ANamespaceIsOpenedAgainWithoutEndingLeases) {
  const Cache idle = Must(client_.Open("idle", kChunkBytes, 4));
  ASSERT_EQ(Must(idle.Put(keys_, {Content(keys_[0])})), 1);
  ASSERT_OK(StoreChain(cache_, buffer_, keys_).Wait());
  const Hit hit = Must(cache_.Lookup(keys_));
  for (int i = 0; i < 1030; ++i) ASSERT_OK(client_.Open(absl::StrCat(i), kChunkBytes, 4));
  ASSERT_THAT(Must(client_.StatusJson()), testing::Not(testing::HasSubstr("\"idle\"")));
  EXPECT_EQ(Must(idle.Lookup(keys_)).count(), 1);
  EXPECT_EQ(Must(hit.Load(buffer_, {Ids(0, 8)}).Wait()), 8);
}

class FrozenTest : public ClientFixture {
 protected:
  // Returns when the daemon has dealt with all that it was sent while frozen.
  void ThawAndSettle() const {
    daemon_.Thaw();
    EXPECT_OK(client_.Drain());
    EXPECT_TRUE(StatusBecomes(client_, "transfers_in_flight", 0));
  }
};

TEST_F(FrozenTest, EveryCallEndsAtItsTimeoutAndWorksAfterwards) {
  const Client client = Connect(absl::Milliseconds(500));
  const Cache cache = Must(client.Open("model", kChunkBytes, 4));
  const HostBuffer buffer = Must(cache.CreateHostBuffer(8));
  daemon_.Freeze();
  const auto late = [](const auto& result) {
    return Fails(result, StatusCode::kDeadlineExceeded, "did not answer");
  };
  EXPECT_TRUE(late(cache.Lookup(keys_)));
  EXPECT_TRUE(late(cache.CreateHostBuffer(1)));
  EXPECT_TRUE(late(StoreChain(cache, buffer, keys_).Wait()));
  EXPECT_TRUE(late(cache.Get(keys_)));
  EXPECT_TRUE(late(Client::Connect(daemon_.address(), {.timeout = absl::Milliseconds(100)})));
  ThawAndSettle();
  EXPECT_EQ(Must(StoreChain(cache, buffer, keys_).Wait()), 8);
}

TEST_F(FrozenTest, ACancelledLoadLeavesReusedBlocksAlone) {
  ASSERT_OK(StoreChain(cache_, buffer_, keys_).Wait());
  const Hit hit = Must(cache_.Lookup(keys_));
  daemon_.Freeze();
  Transfer load = hit.Load(buffer_, {Ids(0, 8)});
  EXPECT_FALSE(load.WaitUntilBlocksFree(absl::Milliseconds(50)));
  load.Cancel();
  EXPECT_TRUE(load.Done());
  EXPECT_TRUE(Fails(load.Wait(), StatusCode::kCancelled, "cancelled"));
  for (uint32_t slot = 0; slot < 8; ++slot) Reuse(buffer_[slot]);
  ThawAndSettle();
  for (uint32_t slot = 0; slot < 8; ++slot) EXPECT_TRUE(IsAsReused(buffer_[slot]));
}

TEST_F(FrozenTest, AStoreThatWasDroppedDoesNotPublishReusedBlocks) {
  daemon_.Freeze();
  EXPECT_FALSE(StoreChain(cache_, buffer_, keys_).WaitUntilBlocksFree(absl::Milliseconds(50)));
  for (uint32_t slot = 0; slot < 8; ++slot) Reuse(buffer_[slot]);
  ThawAndSettle();
  EXPECT_EQ(Must(cache_.Lookup(keys_)).count(), 0);
}

TEST_F(FrozenTest, TransfersBeyondTheBoundAreRefusedAtOnce) {
  daemon_.Freeze();
  std::vector<Transfer> stores;
  while (stores.size() < 1024) stores.push_back(cache_.Store(keys_, buffer_, {{0}}));
  EXPECT_FALSE(stores.back().Done());
  EXPECT_TRUE(Fails(cache_.Store(keys_, buffer_, {{0}}).Wait(), StatusCode::kResourceExhausted,
                    "1024 transfers"));
}

TEST_F(FrozenTest, ACallThatOverfillsTheSocketStillEnds) {
  const Cache cache = Must(Connect(absl::Seconds(1)).Open("model", kChunkBytes, 4));
  const std::vector<Key> longest(131072);
  ASSERT_OK(cache.Lookup(longest));
  daemon_.Freeze();
  EXPECT_TRUE(Fails(cache.Lookup(longest), StatusCode::kDeadlineExceeded, "did not answer"));
  ThawAndSettle();
  EXPECT_OK(cache.Lookup(longest));
}

// A daemon that listens on a port of its own choice too.
class TcpTest : public testing::Test {
 protected:
  Client Connect(absl::Duration timeout) const {
    const std::string log = daemon_.Log();
    const size_t at = log.rfind("127.0.0.1:");
    return Must(Client::Connect(log.substr(at, log.find_first_of(" \n", at) - at), {timeout}));
  }

  void SetUp() override {
    ASSERT_TRUE(Eventually([&] { return daemon_.Log().find("127.0.0.1:") != std::string::npos; }));
  }

  DaemonProcess daemon_{{.flags = {"--listen", "127.0.0.1:0"}}};
};

TEST_F(TcpTest, MemoryCannotBeRegistered) {
  EXPECT_TRUE(Fails(Must(Connect(kPatient).Open("model", kChunkBytes, 4)).CreateHostBuffer(1),
                    StatusCode::kPermissionDenied, "Put and Get"));
}

TEST_F(TcpTest, APutToAFrozenDaemonEndsAtItsTimeout) {
  const Cache cache = Must(Connect(absl::Seconds(1)).Open("model", kChunkBytes, 4));
  const std::vector<Key> keys = Chain("prompt", 64);
  const std::vector<std::string> chunks(keys.size(), Content(keys[0]));
  daemon_.Freeze();
  EXPECT_TRUE(Fails(cache.Put(keys, chunks), StatusCode::kDeadlineExceeded, "did not answer"));
  daemon_.Thaw();
  EXPECT_EQ(Must(cache.Put(keys, chunks)), keys.size());
}

// Freezes the daemon while it copies a load.
class ClaimedTest : public FrozenTest {
 protected:
  static constexpr uint32_t kChunks = 6;

  void SetUp() override {
    ASSERT_EQ(Must(StoreChain(large_, Must(large_.CreateHostBuffer(kChunks)), chain_).Wait()),
              kChunks);
    // The daemon may get through between the first byte and the signal.
    for (int attempt = 0; attempt < 50; ++attempt) {
      // Its pages have yet to be faulted in, which makes the copy slow.
      target_ = Must(large_.CreateHostBuffer(kChunks));
      load_ = Must(large_.Lookup(chain_)).Load(*target_, {Ids(0, kChunks)});
      const volatile auto* first = reinterpret_cast<const volatile uint64_t*>((*target_)[0].data());
      while (*first == 0 && !load_->Done()) std::this_thread::yield();
      daemon_.Freeze();
      load_->Cancel();
      if (IsStillClaimed(load_->Wait().status())) return;
      daemon_.Thaw();
    }
    FAIL() << "never caught the daemon in the middle of a load";
  }

  const Cache large_ = Must(client_.Open("large", 8 << 20, 4));
  const std::vector<Key> chain_ = Chain("large", kChunks);
  std::optional<HostBuffer> target_;
  std::optional<Transfer> load_;
};

TEST_F(ClaimedTest, TheBlocksAreFreeOnceTheDaemonHasGoneOn) {
  EXPECT_TRUE(load_->Done());
  EXPECT_FALSE(load_->WaitUntilBlocksFree(absl::Milliseconds(20)));
  daemon_.Thaw();
  ASSERT_TRUE(load_->WaitUntilBlocksFree(kPatient));
  for (uint32_t slot = kChunks; slot-- > 0;) Reuse((*target_)[slot]);
  ThawAndSettle();
  for (uint32_t slot = 0; slot < kChunks; ++slot) EXPECT_TRUE(IsAsReused((*target_)[slot]));
  EXPECT_TRUE(Fails(load_->Wait(), StatusCode::kCancelled, "cancelled"));
  EXPECT_EQ(LoadChain(large_, *target_, chain_), kChunks);
}

TEST_F(ClaimedTest, TheBlocksAreFreeOnceTheDaemonIsDead) {
  EXPECT_FALSE(load_->WaitUntilBlocksFree(absl::ZeroDuration()));
  daemon_.Kill();
  EXPECT_TRUE(load_->WaitUntilBlocksFree(absl::ZeroDuration()));
}

}  // namespace
}  // namespace kvloft::client
