# The library compiled again with sanitizers, under the tests' ordinary objects.

set(source_dir ${PROJECT_SOURCE_DIR}/src)

# sparsetile_sanitized(<target> <sanitizers> <regex>) instruments the library's sources that match.
# The linker takes the others from the ordinary library.
function(sparsetile_sanitized target sanitizers pattern)
  get_property(sources TARGET sparsetile_host_objects PROPERTY SOURCES)
  list(FILTER sources INCLUDE REGEX ${pattern})
  list(TRANSFORM sources PREPEND ${source_dir}/)
  foreach(source IN LISTS sources)
    foreach(property COMPILE_DEFINITIONS COMPILE_OPTIONS)
      get_property(value SOURCE ${source} DIRECTORY ${source_dir} PROPERTY ${property})
      if(value)
        set_property(SOURCE ${source} PROPERTY ${property} ${value})
      endif()
    endforeach()
  endforeach()
  add_library(${target} OBJECT ${sources})
  target_compile_options(${target} PRIVATE
    -O1 -g1 -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_link_options(${target} INTERFACE -fsanitize=${sanitizers})
  target_link_libraries(${target} PUBLIC sparsetile_static)
  # The lint has seen these sources already.
  set_property(TARGET ${target} PROPERTY EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# The operations on the CPU, and the file readers with their fuzz.
sparsetile_sanitized(sparsetile_address address,undefined .)
add_executable(sparsetile_address_tests)
target_link_libraries(sparsetile_address_tests PRIVATE sparsetile_address
  sparsetile_op_tests sparsetile_io_tests sparsetile_moe_group_tests GTest::gmock_main)
foreach(shard 0 1)
  add_test(NAME sanitizers.address.${shard} COMMAND sparsetile_address_tests --gtest_filter=-*/Gpu)
  set_property(TEST sanitizers.address.${shard} PROPERTY ENVIRONMENT
    GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${shard})
endforeach()

# Ranks as threads. The sanitizer cannot see OpenMP's barriers, so each rank computes alone.
sparsetile_sanitized(sparsetile_thread thread ^moe/)
add_executable(sparsetile_thread_tests thread_main.cpp)
target_link_libraries(sparsetile_thread_tests PRIVATE
  sparsetile_thread sparsetile_moe_group_tests GTest::gtest)
add_test(NAME sanitizers.thread COMMAND sparsetile_thread_tests --gtest_filter=-*/Gpu)
set_property(TEST sanitizers.thread PROPERTY ENVIRONMENT OMP_NUM_THREADS=1)
