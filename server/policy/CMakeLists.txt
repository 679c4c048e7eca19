kvloft_library(policy kvloft_common absl::flat_hash_map absl::time absl::function_ref
               absl::node_hash_map absl::span absl::strings)
