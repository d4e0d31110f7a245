add_executable(io_tests io_test.cpp)
target_link_libraries(io_tests PRIVATE sparsetile_static GTest::gmock_main)
target_compile_options(io_tests PRIVATE -O0)
gtest_discover_tests(io_tests DISCOVERY_MODE PRE_TEST)
