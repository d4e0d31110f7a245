add_executable(runtime_tests
  architecture_test.cpp compile_test.cpp device_test.cpp disk_cache_test.cpp info_test.cpp
  tensor_map_test.cpp)
target_link_libraries(runtime_tests PRIVATE sparsetile_static GTest::gmock_main)

# The library asks the loader for libcuda.so.1, and gets this one because it is loaded already.
add_library(fake_driver SHARED fake_driver.cpp)
target_include_directories(fake_driver PRIVATE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(fake_driver PROPERTIES
  OUTPUT_NAME cuda
  SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY fake_driver)

add_executable(fake_driver_tests fake_driver_test.cpp workspace_test.cpp)
target_link_libraries(fake_driver_tests PRIVATE fake_driver sparsetile_static GTest::gmock_main)
# Unlike a RUNPATH, an RPATH comes before an LD_LIBRARY_PATH that leads to a real driver.
target_link_options(fake_driver_tests PRIVATE LINKER:--disable-new-dtags)

foreach(tests runtime_tests fake_driver_tests)
  target_compile_options(${tests} PRIVATE -O0)
  gtest_discover_tests(${tests} DISCOVERY_MODE PRE_TEST)
endforeach()

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME Package.Installs
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME Package.ServesFindPackage
  COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/consumer ${CMAKE_CURRENT_BINARY_DIR}/consumer
    --build-generator ${CMAKE_GENERATOR}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
    --test-command consumer)
set_tests_properties(Package.Installs PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(Package.ServesFindPackage PROPERTIES FIXTURES_REQUIRED installed)
