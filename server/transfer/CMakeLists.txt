kvloft_library(transfer kvloft_common absl::int128)
