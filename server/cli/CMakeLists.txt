# A library, so that tests can reach the parts of the commands. Its main.cc is the binary's.
kvloft_library(cli kvloft_cache kvloft_client kvloft_config kvloft_metrics kvloft_planner
               kvloft_rpc kvloft_tiers kvloft_transfer)
get_target_property(sources kvloft_cli SOURCES)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
set_target_properties(kvloft_cli PROPERTIES SOURCES "${sources}")
target_link_libraries(kvloft_cli PRIVATE nlohmann_json::nlohmann_json)

add_executable(kvloft main.cc)
target_link_libraries(kvloft PRIVATE kvloft_cli CLI11::CLI11)
