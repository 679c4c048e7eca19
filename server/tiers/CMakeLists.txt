pkg_check_modules(uring REQUIRED IMPORTED_TARGET liburing)
pkg_check_modules(s3 REQUIRED IMPORTED_TARGET libcurl pugixml)

kvloft_library(tiers kvloft_arena kvloft_numa)
target_link_libraries(kvloft_tiers PRIVATE PkgConfig::uring PkgConfig::s3 OpenSSL::Crypto
                      kvloft_peer_proto)
