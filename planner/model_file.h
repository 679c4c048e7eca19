// Finds a model's config.json on this machine. Nothing is downloaded.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace kvloft::plan {

struct ModelFile {
  std::string path;
  std::string text;
};

// `model` is the file, its folder, or an id in the Hugging Face cache. Errors are InvalidArgument.
absl::StatusOr<ModelFile> ReadModelFile(const std::string& model);

}  // namespace kvloft::plan
