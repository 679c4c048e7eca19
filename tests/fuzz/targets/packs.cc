// The names and footers of a shared tier's packs, which any daemon may have written or left.

#include "tests/fuzz/sealed.h"

namespace kvloft::fuzz {
namespace {

bool CheckName(absl::string_view path) {
  const std::optional<PackName> name = PackName::Parse(path);
  if (!name) return false;
  Require(name->Path() == path, "a pack has one name");
  Require(path.find("..") == absl::string_view::npos, "a name stays inside the tier");
  return true;
}

bool Run(absl::string_view input) {
  if (CheckName(input)) return true;
  ParseFooter(input).IgnoreError();
  // A footer is padded to whole pages, which the input need not spell out.
  std::string body(input);
  body.resize(PagesFor(body.size() + kTrailerBytes) * kPageBytes - kTrailerBytes);
  const absl::StatusOr<PackContents> contents =
      ParseFooter(Sealed(body, EncodeFooter(ExamplePack())));
  if (!contents.ok()) return false;
  CheckContents(*contents);
  const std::string footer = EncodeFooter(*contents);
  Require(footer.size() == contents->name.footer_bytes(), "a footer is as long as its name says");
  Require(footer.compare(0, contents->RecordBytes(), body, 0, contents->RecordBytes()) == 0,
          "a footer is written as it was read");
  return true;
}

std::vector<std::string> Seeds() {
  const PackContents pack = ExamplePack();
  return {pack.name.Path(), EncodeFooter(pack).substr(0, pack.RecordBytes())};
}

const bool registered = Register({"packs", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
