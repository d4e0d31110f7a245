# These run under the address sanitizer, in tests/sanitizers.
add_library(sparsetile_io_tests OBJECT io_test.cpp)
target_link_libraries(sparsetile_io_tests PUBLIC sparsetile_internal GTest::gmock)
target_compile_options(sparsetile_io_tests PRIVATE -O0)
