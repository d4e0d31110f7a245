# The tests of the operations. They are objects that need only headers, so that the host model can
# link them against its own GPU.
file(GLOB sources CONFIGURE_DEPENDS support/*.cpp attention/*.cpp core/*.cpp indexer/*.cpp
  kv_cache/*.cpp layout/*.cpp mask/*.cpp merge/*.cpp mla/*.cpp moe/reduce_rows_test.cpp
  pages/*.cpp)
set(support ${sources})
list(FILTER support EXCLUDE REGEX "_test\\.cpp$")
list(FILTER sources INCLUDE REGEX "_test\\.cpp$")

add_library(sparsetile_test_support OBJECT ${support})
target_include_directories(sparsetile_test_support PUBLIC .)
target_link_libraries(sparsetile_test_support PUBLIC sparsetile_internal GTest::gtest)
target_sources(sparsetile_test_support INTERFACE $<TARGET_OBJECTS:sparsetile_test_support>)

# Only the support code and the references run long. The rest compiles much faster unoptimised.
add_library(sparsetile_op_tests OBJECT ${sources})
target_link_libraries(sparsetile_op_tests PUBLIC sparsetile_test_support)
target_compile_options(sparsetile_op_tests PRIVATE -O0)

add_executable(sparsetile_tests attention/card/graph_test.cpp kv_cache/card/replay_test.cpp)
target_link_libraries(sparsetile_tests PRIVATE
  sparsetile_op_tests sparsetile_static GTest::gtest_main)
gtest_discover_tests(sparsetile_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

add_executable(sparsetile_precompile_tests precompile.cpp)
target_include_directories(sparsetile_precompile_tests PRIVATE .)
target_link_libraries(sparsetile_precompile_tests PRIVATE sparsetile_static)
