pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
find_library(KVLOFT_CIVETWEB civetweb REQUIRED)

kvloft_library(metrics kvloft_cache)
target_link_libraries(kvloft_metrics PRIVATE nlohmann_json::nlohmann_json PkgConfig::prometheus
                      ${KVLOFT_CIVETWEB})
