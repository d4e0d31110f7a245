# The library does not embed the probes, so their specs carry their text.
set(probe_source "")
foreach(file params.h probes.cuh)
  file(READ ${file} text)
  string(REGEX REPLACE "#pragma once|#include \"params.h\"" "" text "${text}")
  string(APPEND probe_source "#line 1 \"${file}\"\n${text}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
endforeach()
file(CONFIGURE OUTPUT probe_source.h @ONLY
  CONTENT "inline constexpr char kProbeSource[] = R\"source(@probe_source@)source\";\n")

# These run on the card here, and on the host model in tests/model.
add_library(sparsetile_probe_tests OBJECT probe.cpp copy_test.cpp matrix_test.cpp thread_test.cpp
  fp8_test.cpp)
target_include_directories(sparsetile_probe_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(sparsetile_probe_tests PUBLIC sparsetile_internal GTest::gtest)

add_executable(sparsetile_ptx_tests compile_test.cpp)
target_link_libraries(sparsetile_ptx_tests PRIVATE
  sparsetile_probe_tests sparsetile_static GTest::gtest_main)
gtest_discover_tests(sparsetile_ptx_tests DISCOVERY_MODE PRE_TEST)
