# These share the references of the operations' tests, and so their executable.
target_sources(sparsetile_tests PRIVATE kernels_test.cpp threads_test.cpp)
