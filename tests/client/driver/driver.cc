// Runs the C++ client on commands from standard input, so that one suite of tests in Python covers
// both clients. tests/python/cpp_client.py is the other end.
//
// A command is the line "TAG SIZE VERB HANDLE NUMBER...", followed by SIZE bytes of payload. Its
// reply is the line "TAG CODE SIZE", followed by SIZE bytes of the result or the error's message.
// HANDLE is the TAG of the command that created the object to call. Each command runs on a thread
// of its own, so replies come in any order. The program exits at the end of its input.
#include <chrono>
#include <cstdint>
#include <future>
#include <iostream>
#include <iterator>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cpp/client.h"
#include "common/status.h"

namespace kvloft::client {
namespace {

constexpr size_t kKeyBytes = sizeof(Key::bytes);

using Object = std::variant<Client, Cache, HostBuffer, Hit, Transfer>;
using Reply = absl::StatusOr<std::string>;

struct Command {
  // The first `count` keys of the payload.
  std::vector<Key> Keys(size_t count) const {
    std::vector<Key> keys(count);
    for (size_t i = 0; i < count; ++i) {
      keys[i] = Key::FromBytes(absl::string_view(payload).substr(i * kKeyBytes, kKeyBytes)).value();
    }
    return keys;
  }
  std::vector<Key> Keys() const { return Keys(payload.size() / kKeyBytes); }
  // A transfer's numbers are its buffer's handle and then its slots.
  Blocks Slots() const { return {std::vector<int32_t>(numbers.begin() + 1, numbers.end())}; }

  int64_t tag = 0;
  std::string verb;
  int64_t handle = 0;
  std::vector<int64_t> numbers;
  std::string payload;
};

Reply Number(const absl::StatusOr<uint32_t>& number) {
  KVLOFT_RETURN_IF_ERROR(number.status());
  return absl::StrCat(*number);
}

Reply Empty(const absl::Status& status) { return status.ok() ? Reply("") : Reply(status); }

Reply Unknown(const Command& command) { return absl::UnimplementedError(command.verb); }

// Any thread may call it.
class Driver {
 public:
  void Serve(const Command& command) {
    const Reply reply = Run(command);
    const std::string payload = reply.ok() ? *reply : std::string(reply.status().message());
    const std::string code = IsStillClaimed(reply.status())
                                 ? "STILL_CLAIMED"
                                 : absl::StatusCodeToString(reply.status().code());
    const std::scoped_lock lock(mutex_);
    std::cout << command.tag << ' ' << code << ' ' << payload.size() << '\n'
              << payload << std::flush;
  }

 private:
  Reply Run(const Command& command) {
    if (command.verb == "connect") {
      const ConnectOptions options{.timeout = absl::Milliseconds(command.numbers.at(0))};
      return Add(command, Client::Connect(command.payload, options));
    }
    // A dropped object is destroyed when this reference goes, outside the lock.
    const std::shared_ptr<Object> object = Find(command.handle);
    if (command.verb != "drop") {
      return std::visit([&](auto& each) { return Call(each, command); }, *object);
    }
    const std::scoped_lock lock(mutex_);
    objects_.erase(command.handle);
    return "";
  }

  Reply Call(const Client& client, const Command& command) {
    if (command.verb == "drain") return Empty(client.Drain());
    if (command.verb == "status") return client.StatusJson();
    if (command.verb != "open") return Unknown(command);
    return Add(command, client.Open(command.payload, command.numbers.at(0), command.numbers.at(1)));
  }

  Reply Call(const Cache& cache, const Command& command) {
    if (command.verb == "buffer")
      return Add(command, cache.CreateHostBuffer(command.numbers.at(0)));
    if (command.verb == "lookup") return Add(command, cache.Lookup(command.Keys()));
    if (command.verb == "store") {
      return Add<Transfer>(command, cache.Store(command.Keys(), Buffer(command), command.Slots()));
    }
    if (command.verb == "get") {
      KVLOFT_ASSIGN_OR_RETURN(const auto chunks, cache.Get(command.Keys()));
      return absl::StrJoin(chunks, "");
    }
    if (command.verb != "put") return Unknown(command);
    // The numbers are the count of keys and a chunk's size. The chunks follow the keys.
    const size_t key_count = command.numbers.at(0);
    const size_t chunk_bytes = command.numbers.at(1);
    std::vector<std::string> chunks;
    for (size_t at = key_count * kKeyBytes; at < command.payload.size(); at += chunk_bytes) {
      chunks.push_back(command.payload.substr(at, chunk_bytes));
    }
    return Number(cache.Put(command.Keys(key_count), chunks));
  }

  static Reply Call(const HostBuffer& buffer, const Command& command) {
    const absl::Span<std::byte> slot = buffer[command.numbers.at(0)];
    char* const bytes = reinterpret_cast<char*>(slot.data());
    if (command.verb == "read") return std::string(bytes, slot.size());
    if (command.verb != "write") return Unknown(command);
    command.payload.copy(bytes, slot.size());
    return "";
  }

  Reply Call(const Hit& hit, const Command& command) {
    if (command.verb == "count") return Number(hit.count());
    if (command.verb != "load") return Unknown(command);
    return Add<Transfer>(command, hit.Load(Buffer(command), command.Slots()));
  }

  static Reply Call(Transfer& transfer, const Command& command) {
    if (command.verb == "wait") return Number(transfer.Wait());
    if (command.verb == "done") return Number(transfer.Done());
    if (command.verb == "reason") return transfer.reason();
    if (command.verb == "blocks_free") {
      return Number(transfer.WaitUntilBlocksFree(absl::Milliseconds(command.numbers.at(0))));
    }
    if (command.verb != "cancel") return Unknown(command);
    transfer.Cancel();
    return "";
  }

  template <typename T>
  Reply Add(const Command& command, absl::StatusOr<T> object) {
    KVLOFT_RETURN_IF_ERROR(object.status());
    const std::scoped_lock lock(mutex_);
    objects_[command.tag] = std::make_shared<Object>(*std::move(object));
    return absl::StrCat(command.tag);
  }

  std::shared_ptr<Object> Find(int64_t handle) {
    const std::scoped_lock lock(mutex_);
    return objects_.at(handle);
  }

  HostBuffer Buffer(const Command& command) {
    return std::get<HostBuffer>(*Find(command.numbers.at(0)));
  }

  std::mutex mutex_;  // Guards `objects_` and standard output.
  std::map<int64_t, std::shared_ptr<Object>> objects_;
};

bool Read(Command& command) {
  std::string line;
  if (!std::getline(std::cin, line)) return false;
  std::istringstream words(line);
  std::streamsize size_bytes = 0;
  words >> command.tag >> size_bytes >> command.verb >> command.handle;
  command.numbers.assign(std::istream_iterator<int64_t>(words), {});
  command.payload.resize(size_bytes);
  return static_cast<bool>(std::cin.read(command.payload.data(), size_bytes));
}

void ServeStandardInput() {
  std::cin.tie(nullptr);  // Or reading would flush the output without its lock.
  Driver driver;
  std::list<std::future<void>> running;  // Destroying a future waits for its thread.
  for (Command command; Read(command);) {
    running.remove_if([](const std::future<void>& each) {
      return each.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    running.push_back(
        std::async(std::launch::async, [&driver, command]() noexcept { driver.Serve(command); }));
  }
}

}  // namespace
}  // namespace kvloft::client

int main() { kvloft::client::ServeStandardInput(); }
