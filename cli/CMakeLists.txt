sparsetile_require(CLI11)

# All but the flags, so that tests can link it.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${CMAKE_CURRENT_SOURCE_DIR}/main.cpp)
add_library(sparsetile_commands STATIC ${sources})
target_include_directories(sparsetile_commands PUBLIC .)
target_link_libraries(sparsetile_commands PUBLIC sparsetile_static)
# Each family's cases have constants of their own, under the same names.
list(FILTER sources INCLUDE REGEX "/bench/[^/]+$")
set_property(SOURCE ${sources} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(sparsetile_cli main.cpp)
target_link_libraries(sparsetile_cli PRIVATE sparsetile_commands CLI11::CLI11)
set_target_properties(sparsetile_cli PROPERTIES
  OUTPUT_NAME sparsetile
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# These files run once a command, and optimising their libraries would double the build's time.
set_property(SOURCE main.cpp bench/commands.cpp PROPERTY COMPILE_OPTIONS -O0)

if(NOT SKBUILD)
  sparsetile_install(sparsetile_cli ${CMAKE_INSTALL_BINDIR})
endif()
