# Ranks are child processes, so this program must not itself start CUDA, OpenMP or MPI.
add_executable(sparsetile_transport_tests cuda_test.cpp processes.cpp watchdog_test.cpp)
target_compile_options(sparsetile_transport_tests PRIVATE -O0)
target_link_libraries(sparsetile_transport_tests PRIVATE
  sparsetile_moe_layer sparsetile_static GTest::gtest_main)
gtest_discover_tests(sparsetile_transport_tests DISCOVERY_MODE PRE_TEST)

add_executable(sparsetile_mpi_tests mpi_test.cpp)
target_compile_options(sparsetile_mpi_tests PRIVATE -O0)
target_link_libraries(sparsetile_mpi_tests PRIVATE
  sparsetile_moe_layer sparsetile_static GTest::gtest)

# Without Open MPI's launcher the test reports itself skipped.
add_test(NAME transports.mpi COMMAND sh -c [[
  mpirun --version 2>&1 | grep -q 'Open MPI' || exit 77
  exec mpirun -n 4 --oversubscribe --bind-to none "$0" --gtest_brief=1]]
  $<TARGET_FILE:sparsetile_mpi_tests>)
set(on_this_host OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_pml=ob1
  OMPI_MCA_btl=self,vader OMPI_MCA_btl_vader_single_copy_mechanism=none
  OMPI_MCA_oob_tcp_if_include=lo)
set_tests_properties(transports.mpi PROPERTIES
  ENVIRONMENT "${on_this_host}" SKIP_RETURN_CODE 77 TIMEOUT 300)
