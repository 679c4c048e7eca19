find_package(spdlog REQUIRED)

kvloft_library(common Threads::Threads absl::any_invocable absl::btree absl::cleanup
               absl::flat_hash_map absl::flat_hash_set absl::span absl::status absl::statusor
               absl::str_format absl::strings absl::time)
target_link_libraries(kvloft_common PRIVATE OpenSSL::Crypto nlohmann_json::nlohmann_json
                      spdlog::spdlog ${CMAKE_DL_LIBS})
target_compile_definitions(kvloft_common PUBLIC KVLOFT_VERSION="${PROJECT_VERSION}")
# The simulation and the fuzzers have a log of their own.
set_source_files_properties(log.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
