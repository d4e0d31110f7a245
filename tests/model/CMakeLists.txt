sparsetile_require(Boost)

set(source_dir ${PROJECT_SOURCE_DIR}/src)
set(sanitizers -fsanitize=address,alignment,bounds,shift-exponent,signed-integer-overflow)

# How the model compiles a kernel. Its own device/ptx comes first on the include path.
set(kernel_command "'${CMAKE_CXX_COMPILER}'" -std=c++20 -O1 -g1 -fPIC -nostdinc
  -fno-strict-aliasing ${sanitizers} -fno-sanitize-recover=all
  "-I'${CMAKE_CURRENT_SOURCE_DIR}/include'" "-I'${source_dir}'")
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-ftrivial-auto-var-init=pattern SPARSETILE_CAN_POISON_LOCALS)
if(SPARSETILE_CAN_POISON_LOCALS)
  list(APPEND kernel_command -ftrivial-auto-var-init=pattern)
endif()
list(JOIN kernel_command " " kernel_command)
set_property(SOURCE compiler.cpp PROPERTY COMPILE_DEFINITIONS
  SPARSETILE_MODEL_COMPILER="${kernel_command}"
  SPARSETILE_MODEL_CACHE="${CMAKE_CURRENT_BINARY_DIR}/kernels")

# The library on a pretend card. Only kernels are instrumented: the model checks its own ranges.
add_library(sparsetile_model OBJECT
  backtrace.cpp block.cpp card.cpp compiler.cpp copies.cpp fiber.cpp matrices.cpp scheduler.cpp
  peers.cpp staging.cpp synchronization.cpp transport.cpp)
target_include_directories(sparsetile_model PRIVATE include INTERFACE .)
target_compile_options(sparsetile_model PRIVATE -O3 -fno-strict-aliasing)
target_link_libraries(sparsetile_model PUBLIC sparsetile_internal Boost::context)
target_sources(sparsetile_model INTERFACE $<TARGET_OBJECTS:sparsetile_host_objects>)
target_link_options(sparsetile_model INTERFACE ${sanitizers} -rdynamic)

add_executable(sparsetile_model_tests main.cpp faults_test.cpp)
target_link_libraries(sparsetile_model_tests PRIVATE
  sparsetile_model sparsetile_probe_tests GTest::gmock)
add_test(NAME model.primitives COMMAND sparsetile_model_tests --gtest_filter=Ptx*)
add_test(NAME model.faults COMMAND sparsetile_model_tests --gtest_filter=Model*)

add_executable(sparsetile_model_op_tests main.cpp)
target_link_libraries(sparsetile_model_op_tests PRIVATE sparsetile_model sparsetile_op_tests)
foreach(shard 0 1)
  add_test(NAME model.operations.${shard}
    COMMAND sparsetile_model_op_tests --gtest_filter=*/Gpu-MlaSchedules.*)
  set_property(TEST model.operations.${shard} PROPERTY ENVIRONMENT
    GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${shard} SPARSETILE_REQUIRE_GPU=1)
endforeach()

# Two multiprocessors keep the others quick, but are too few to split a list in every way.
add_test(NAME model.schedules COMMAND sparsetile_model_op_tests
  --gtest_filter=MlaSchedules.*:TopK.UnevenRowsShareTheBlocks/Gpu)
set_property(TEST model.schedules PROPERTY ENVIRONMENT
  SPARSETILE_MODEL_MULTIPROCESSORS=7 SPARSETILE_REQUIRE_GPU=1)

# A sample of MLA's portable kernel, with the shortest ring and with the longest.
add_test(NAME model.mla.sm_89 COMMAND sparsetile_model_op_tests
  --gtest_filter=MlaSchedules.*:SparseMlaContract.NeedsNoPadding/Gpu)
set_property(TEST model.mla.sm_89 PROPERTY ENVIRONMENT
  SPARSETILE_ARCH=sm_89 SPARSETILE_MODEL_MULTIPROCESSORS=7 SPARSETILE_REQUIRE_GPU=1)
add_test(NAME model.mla.sm_80 COMMAND sparsetile_model_op_tests
  --gtest_filter=PagedMla.RandomCalls/Gpu)
set_property(TEST model.mla.sm_80 PROPERTY ENVIRONMENT
  SPARSETILE_ARCH=sm_80 SPARSETILE_REQUIRE_GPU=1)

# A sample of every other family, as the card with the fewest instructions and the least shared memory.
set(portable_sample
  AttentionContract.EveryBlockSize/Gpu
  AttentionContract.WideHeadsFillWholeTiles/Gpu
  AttentionSoftmax.ARowRescalesAlikeWithAndWithoutItsNeighbours/Gpu
  PagedAttention.RandomCalls/Gpu
  Indexer.HeadCountsAndPicksWithoutPadding/Gpu
  Indexer.LongRowsGoRoundTheRingOfKeys/Gpu
  Indexer.SpeculativeTokensOverAnyPageSize/Gpu
  MergeStates.UsesTheNaturalLogarithm/Gpu
  Paging.WritesTheDocumentedBytes/Gpu
  StridedCopy.KeepsEveryBit/Gpu
)
list(JOIN portable_sample ":" portable_sample)
add_test(NAME model.portable COMMAND sparsetile_model_op_tests --gtest_filter=${portable_sample})
set_property(TEST model.portable PROPERTY ENVIRONMENT
  SPARSETILE_ARCH=sm_86 SPARSETILE_REQUIRE_GPU=1)

# The model reports deadlocks, but a kernel can still loop for ever.
get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES TIMEOUT 900)
