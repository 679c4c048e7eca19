// A client of the soak test. It fails on a wrong byte or an error.
//
//   kvloft-soak-client ADDRESS SEED SECONDS REQUESTS_PER_SECOND CONVERSATIONS
//
// With 0 conversations it floods: every prompt is new and long, and it keeps leases on the latest.

#include <deque>
#include <iostream>
#include <random>
#include <string>

#include "absl/time/clock.h"
#include "common/status.h"
#include "tests/endurance/conversation.h"

namespace kvloft {
namespace {

constexpr uint64_t kChunkBytes = 8192;
constexpr uint32_t kFloodChunks = 64;
constexpr size_t kFloodLeases = 16;

absl::Status Converse(const Engine& engine, uint64_t number) {
  const Conversation conversation{number, static_cast<uint32_t>(4 + number % 9)};
  KVLOFT_ASSIGN_OR_RETURN(const uint32_t arrived, number % 8 == 0 ? engine.Get(conversation)
                                                                  : engine.Restore(conversation));
  if (arrived == conversation.chunks) return absl::OkStatus();
  return engine.Store(conversation, arrived).Wait().status();
}

// It loads each prompt once, so that the policy cannot simply write them off.
absl::Status Flood(const Engine& engine, uint64_t number, std::deque<client::Hit>& leases) {
  const Conversation conversation{number, kFloodChunks};
  KVLOFT_RETURN_IF_ERROR(engine.Store(conversation).Wait().status());
  KVLOFT_RETURN_IF_ERROR(engine.Restore(conversation).status());
  absl::StatusOr<client::Hit> hit = engine.cache().Lookup(conversation.Keys());
  if (!hit.ok()) return hit.status();
  leases.push_back(*std::move(hit));
  if (leases.size() > kFloodLeases) leases.pop_front();
  return absl::OkStatus();
}

absl::Status Run(const std::string& address, uint64_t seed, absl::Duration lifetime, double rate,
                 uint64_t conversations) {
  KVLOFT_ASSIGN_OR_RETURN(const Engine engine, Engine::Connect(address, kChunkBytes, kFloodChunks));
  std::mt19937_64 random(seed);
  std::exponential_distribution<double> pause(rate);
  std::deque<client::Hit> leases;
  for (const absl::Time end = absl::Now() + lifetime; absl::Now() < end;) {
    KVLOFT_RETURN_IF_ERROR(conversations > 0 ? Converse(engine, random() % conversations)
                                             : Flood(engine, random() >> 8, leases));
    absl::SleepFor(absl::Seconds(pause(random)));
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace kvloft

int main(int argc, char** argv) {
  if (argc != 6) return 2;
  const absl::Status status =
      kvloft::Run(argv[1], std::stoull(argv[2]), absl::Seconds(std::stod(argv[3])),
                  std::stod(argv[4]), std::stoull(argv[5]));
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}
