# The tests of the operations. They are objects that need only headers, so that the host model can
# link them against its own GPU.
file(GLOB sources CONFIGURE_DEPENDS support/*.cpp attention/*.cpp core/*.cpp indexer/*.cpp
  layout/*.cpp mask/*.cpp merge/*.cpp mla/*.cpp pages/*.cpp)
add_library(sparsetile_op_tests OBJECT ${sources})
target_include_directories(sparsetile_op_tests PUBLIC .)
target_link_libraries(sparsetile_op_tests PUBLIC sparsetile_internal GTest::gtest)

# Only the support code and the reference run long. The rest compiles much faster unoptimised.
list(FILTER sources INCLUDE REGEX "_test\\.cpp$")
set_property(SOURCE ${sources} PROPERTY COMPILE_OPTIONS -O0)

add_executable(sparsetile_tests)
target_link_libraries(sparsetile_tests PRIVATE
  sparsetile_op_tests sparsetile_static GTest::gtest_main)
gtest_discover_tests(sparsetile_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

add_executable(sparsetile_precompile_tests precompile.cpp)
target_include_directories(sparsetile_precompile_tests PRIVATE .)
target_link_libraries(sparsetile_precompile_tests PRIVATE sparsetile_static)
