sparsetile_require(fmt xxHash hwy OpenMP nlohmann_json)
sparsetile_carry(fmt::fmt)
find_package(Threads REQUIRED GLOBAL)

set(here ${CMAKE_CURRENT_SOURCE_DIR})
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${here} *.cpp)
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS RELATIVE ${here} *.cuh *.h)
list(FILTER kernel_sources INCLUDE REGEX "^(device/|[^/]+/kernels/|core/arithmetic\\.h$)")

set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_sources.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${here} "-DFILES=${kernel_sources}" -DOUTPUT=${embedded}
          -P ${PROJECT_SOURCE_DIR}/cmake/EmbedSources.cmake
  DEPENDS ${kernel_sources} ${PROJECT_SOURCE_DIR}/cmake/EmbedSources.cmake
  COMMENT "Embedding the kernel sources"
  VERBATIM)
set_property(SOURCE ${embedded} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

# What code inside the project compiles and links with.
add_library(sparsetile_internal INTERFACE)
target_include_directories(sparsetile_internal INTERFACE ${PROJECT_SOURCE_DIR}/include ${here})
target_link_libraries(sparsetile_internal INTERFACE
  fmt::fmt xxHash::header_only hwy::header_only OpenMP::OpenMP_CXX nlohmann_json::nlohmann_json
  Threads::Threads ${CMAKE_DL_LIBS})

# The bottom layer calls the driver, NVRTC and NCCL. The host model links the rest, and replaces it.
set(cuda_pattern "^(gpu/cuda/|moe/transports/cuda/|runtime\\.cpp$)")
set(cuda_sources ${sources})
list(FILTER cuda_sources INCLUDE REGEX ${cuda_pattern})
list(FILTER sources EXCLUDE REGEX ${cuda_pattern})

add_library(sparsetile_host_objects OBJECT ${sources})
target_link_libraries(sparsetile_host_objects PUBLIC sparsetile_internal)

# Highway's assertions would need its library.
set_property(SOURCE cpu/kernels.cpp PROPERTY COMPILE_DEFINITIONS HWY_IS_DEBUG_BUILD=0)

# Lets the compiler vectorise the loops that run mask and score functions.
set_property(SOURCE mask/catalogue.cpp mask/evaluator.cpp PROPERTY COMPILE_OPTIONS
  -fno-trapping-math -fno-math-errno -ffp-contract=off -fno-strict-aliasing)

add_library(sparsetile_cuda_objects OBJECT ${cuda_sources} ${embedded})
target_link_libraries(sparsetile_cuda_objects PUBLIC sparsetile_internal)
set_property(SOURCE runtime.cpp PROPERTY COMPILE_DEFINITIONS SPARSETILE_VERSION="${PROJECT_VERSION}")

set(objects $<TARGET_OBJECTS:sparsetile_host_objects> $<TARGET_OBJECTS:sparsetile_cuda_objects>)

# The whole library with its internal headers, for the command line, Python and the tests.
add_library(sparsetile_static STATIC ${objects})
target_link_libraries(sparsetile_static PUBLIC sparsetile_internal)

# The library that users link.
if(NOT SKBUILD)
  add_library(sparsetile_shared SHARED ${objects})
  add_library(sparsetile::sparsetile ALIAS sparsetile_shared)
  target_link_libraries(sparsetile_shared PRIVATE sparsetile_internal)
  target_link_options(sparsetile_shared PRIVATE LINKER:--gc-sections LINKER:--exclude-libs,ALL)
  target_compile_features(sparsetile_shared PUBLIC cxx_std_20)
  target_include_directories(sparsetile_shared PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(sparsetile_shared PROPERTIES
    OUTPUT_NAME sparsetile
    EXPORT_NAME sparsetile
    VERSION ${PROJECT_VERSION}
    SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
endif()
