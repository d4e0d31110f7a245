# A seeded layer and its checks, which the tests between processes use too.
add_library(sparsetile_moe_layer OBJECT layer.cpp)
target_link_libraries(sparsetile_moe_layer PUBLIC sparsetile_test_support)
target_sources(sparsetile_moe_layer INTERFACE $<TARGET_OBJECTS:sparsetile_moe_layer>)

add_library(sparsetile_moe_group_tests OBJECT faults_test.cpp layer_test.cpp split_nodes.cpp)
target_link_libraries(sparsetile_moe_group_tests PUBLIC sparsetile_moe_layer)
target_compile_options(sparsetile_moe_group_tests PRIVATE -O0)

add_executable(sparsetile_moe_tests streams_test.cpp)
target_link_libraries(sparsetile_moe_tests PRIVATE
  sparsetile_moe_group_tests sparsetile_static GTest::gtest_main)
target_compile_options(sparsetile_moe_tests PRIVATE -O0)
gtest_discover_tests(sparsetile_moe_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

add_executable(sparsetile_model_moe_tests ../model/main.cpp)
target_link_libraries(sparsetile_model_moe_tests PRIVATE
  sparsetile_model sparsetile_moe_group_tests)
target_compile_options(sparsetile_model_moe_tests PRIVATE -O0)
add_test(NAME model.moe COMMAND sparsetile_model_moe_tests --gtest_filter=*/Gpu)
# Enough multiprocessors for a rank to have several blocks.
set_tests_properties(model.moe PROPERTIES TIMEOUT 900
  ENVIRONMENT "SPARSETILE_MODEL_MULTIPROCESSORS=8;SPARSETILE_REQUIRE_GPU=1")
