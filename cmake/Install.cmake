# What `cmake --install` installs: the programs, and the C++ client for find_package(kvloft).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS kvloft kvloft-bench)
install(FILES LICENSE TYPE DOC)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/kvloft)
install(TARGETS kvloft_client_shared EXPORT kvloftTargets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT kvloftTargets NAMESPACE kvloft:: DESTINATION ${package_folder})
write_basic_package_version_file(kvloftConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/kvloftConfig.cmake ${PROJECT_BINARY_DIR}/kvloftConfigVersion.cmake
        DESTINATION ${package_folder})

install(CODE "
  set(source_folder [[${PROJECT_SOURCE_DIR}]])
  set(scratch_folder [[${PROJECT_BINARY_DIR}/public-headers]])
  set(include_folder [[${CMAKE_INSTALL_INCLUDEDIR}]])")
install(SCRIPT cmake/InstallHeaders.cmake)
