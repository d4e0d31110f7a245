# These share the references of the operations' tests, and so their executable.
target_sources(sparsetile_tests PRIVATE attention_test.cpp indexer_test.cpp kernels_test.cpp threads_test.cpp)
