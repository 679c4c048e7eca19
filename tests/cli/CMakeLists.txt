kvloft_test(cli kvloft_cli)

add_library(hanging_drive MODULE hanging_drive/hanging_drive.cc)
add_library(slow_drive MODULE slow_drive/slow_drive.cc)
set_target_properties(hanging_drive slow_drive PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
