# The program itself is tested by the Python files here.
if(NOT TARGET sparsetile_commands)
  return()
endif()

add_executable(bench_tests bench_test.cpp)
target_link_libraries(bench_tests PRIVATE sparsetile_commands GTest::gmock_main)
target_compile_options(bench_tests PRIVATE -O0)
gtest_discover_tests(bench_tests DISCOVERY_MODE PRE_TEST)
