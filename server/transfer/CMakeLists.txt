kvloft_library(transfer kvloft_common kvloft_numa absl::int128)
