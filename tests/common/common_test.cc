#include <fcntl.h>
#include <sys/socket.h>

#include <atomic>

#include "common/address.h"
#include "common/descriptor_passing.h"
#include "common/duration.h"
#include "common/fence.h"
#include "common/file_io.h"
#include "common/keys.h"
#include "common/size.h"
#include "common/thread_pool.h"
#include "tests/support/testing.h"

namespace kvloft {
namespace {

constexpr auto kInvalid = absl::StatusCode::kInvalidArgument;

TEST(Size, ReadsWhatPeopleAndKubernetesWrite) {
  for (const char* text : {"64GiB", "64Gi", "64 gib", " 68719476736 ", "0.0625Ti", "65536Mi"}) {
    EXPECT_EQ(Must(ParseSize(text)), 64 * kGiB) << text;
  }
  EXPECT_EQ(Must(ParseSize("64 GB")), 64'000'000'000U);
  EXPECT_EQ(Must(ParseSize("64e9")), 64'000'000'000U);
  EXPECT_EQ(Must(ParseSize("1.5tb")), 1'500'000'000'000U);
}

TEST(Size, RefusesNonsenseAndNamesIt) {
  for (const char* text : {"", "GiB", "-1GiB", "1,5GB", "64 gigs", "nan", "inf", "1.5", "9PiB"}) {
    EXPECT_TRUE(Fails(ParseSize(text), kInvalid, absl::StrCat("'", text, "'")));
  }
}

TEST(Size, IsPrintedInTheLargestUnit) {
  EXPECT_EQ(FormatSize(1023), "1023 B");
  EXPECT_EQ(FormatSize(65'536'000), "62.5 MiB");
}

TEST(Duration, RefusesNonsenseAndNamesIt) {
  for (const char* text : {"", "soon", "0", "-1s", "nan", "nand"}) {
    EXPECT_TRUE(Fails(ParseDuration(text), kInvalid, absl::StrCat("'", text, "'")));
  }
}

TEST(Keys, MatchTheDocumentedVectors) {
  const std::vector<Key> keys = ChainKeys({1, 2, 3, 4, 5}, 2);
  ASSERT_EQ(keys.size(), 2U);
  EXPECT_EQ(keys[0].Hex(), "134cf3332901d5705891f1a5ce543960");
  EXPECT_EQ(keys[1].Hex(), "7ecd05df07c402b8ecaaccdcd2268fb2");
  EXPECT_EQ(ChainKeys({1, 2}, 2, "s")[0].Hex(), "5e4e9441550e02abdbe10bb01c963c38");
}

TEST(Keys, SurvivePackingAndRefuseAPartialKey) {
  const std::vector<Key> keys = ChainKeys({1, 2, 3}, 1);
  EXPECT_EQ(Must(UnpackKeys(PackKeys(keys))), keys);
  EXPECT_TRUE(Fails(UnpackKeys(std::string(17, 'k')), kInvalid, "17 bytes"));
}

TEST(Address, TellsUnixFromTcpAndRefusesTheRest) {
  EXPECT_EQ(Must(ParseAddress("unix:///a/b.sock")).descriptor_socket_path(), "/a/b.sock.fd");
  EXPECT_FALSE(Must(ParseAddress("[::1]:7464")).is_unix());
  for (const char* text : {"/a/b.sock", "host", "host:70000", "http://host:1", "unix://"}) {
    EXPECT_TRUE(Fails(ParseAddress(text), kInvalid, text));
  }
  EXPECT_TRUE(Fails(ParseAddress("unix:///" + std::string(110, 'a')), kInvalid, "too long"));
  EXPECT_TRUE(Fails(ParseAddress(std::string("unix:///a\0b", 11)), kInvalid, "no socket file"));
}

TEST(Packets, CarryDescriptorsAndReportAClosedPeer) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  UniqueFd sender(ends[0]);
  const UniqueFd receiver(ends[1]);
  const UniqueFd memory = Must(CreateSealedMemory("test", 8192));
  ASSERT_OK(SendPacket(sender.get(), "hello", {memory.get()}));
  const Packet packet = Must(ReceivePacket(receiver.get()));
  EXPECT_EQ(packet.data, "hello");
  ASSERT_EQ(packet.descriptors.size(), 1U);
  EXPECT_EQ(Must(FileSize(packet.descriptors[0].get())), 8192U);
  EXPECT_FALSE(Resize(packet.descriptors[0].get(), 0).ok());
  sender = {};
  EXPECT_TRUE(Fails(ReceivePacket(receiver.get()), absl::StatusCode::kUnavailable, "closed"));
}

TEST(Fence, ACancelThatSeesNoClaimIsNeverFollowedByACopy) {
  const FencePage page(Must(Mapping::Anonymous(FencePage::kSizeBytes)));
  FenceSlot& slot = page.slot(0);
  std::atomic<uint64_t> offered = 0;
  std::atomic<uint64_t> taken_back = 0;
  std::atomic<uint64_t> copies = 0;
  std::atomic<uint64_t> late_copies = 0;
  std::jthread daemon([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const uint64_t generation = offered;
      if (generation == 0 || !slot.Claim(generation)) continue;
      ++copies;
      if (taken_back >= generation) ++late_copies;
      slot.Unclaim();
    }
  });
  for (uint64_t generation = 1; generation < 200'000 || copies < 100; ++generation) {
    slot.Begin(generation);
    offered = generation;
    slot.Cancel();
    if (!slot.claimed()) taken_back = generation;
  }
  EXPECT_EQ(late_copies, 0U);
}

TEST(ThreadPool, FinishWhatTasksPostBeforeTheyEnd) {
  std::atomic<int> ran = 0;
  {
    ThreadPool workers("test", 2);
    for (int i = 0; i < 100; ++i) workers.Post([&] { workers.Post([&] { ++ran; }); });
  }
  EXPECT_EQ(ran, 100);
}

}  // namespace
}  // namespace kvloft
