// Takes what `kvloft fsck` finds in one tier. Any thread may call it.
#pragma once

#include <cstdint>
#include <string>

namespace kvloft {

class Inspection {
 public:
  virtual ~Inspection() = default;

  // Adds to the bytes of chunks that are going to be read, for the progress line.
  virtual void Expect(uint64_t size_bytes) = 0;
  // A chunk has passed its checksum.
  virtual void Intact(uint64_t size_bytes) = 0;
  // `what` is a phrase such as "chunk 3fa9... fails its checksum".
  virtual void Damaged(const std::string& file, const std::string& what) = 0;
  // Something that is no damage, such as a file in a newer format or what a crashed writer left.
  virtual void Note(const std::string& text) = 0;
};

}  // namespace kvloft
