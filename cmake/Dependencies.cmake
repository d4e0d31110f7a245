include(FetchContent)

# Downloads a tag, and builds of it only what our targets link. It adds nothing to our install.
function(_sparsetile_fetch name repository tag)
  cmake_parse_arguments(PARSE_ARGV 3 arg "HEADERS_ONLY" "" "")
  message(STATUS "${name} is not installed: fetching ${tag}")
  # A folder with no CMakeLists.txt keeps FetchContent from adding the project itself.
  FetchContent_Declare(${name}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
    SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR source BINARY_DIR binary)
  if(NOT arg_HEADERS_ONLY)
    set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
    set(BUILD_SHARED_LIBS OFF)
    set(BUILD_TESTING OFF)
    add_subdirectory(${source} ${binary} EXCLUDE_FROM_ALL SYSTEM)
  endif()
  set(fetched_source ${source} PARENT_SCOPE)
endfunction()

function(_sparsetile_require_fmt)
  find_package(fmt 9 QUIET GLOBAL)
  if(NOT fmt_FOUND)
    _sparsetile_fetch(fmt fmtlib/fmt 10.2.1)
  endif()
endfunction()

function(_sparsetile_require_xxHash)
  find_path(XXHASH_INCLUDE_DIR xxhash.h)
  if(NOT XXHASH_INCLUDE_DIR)
    _sparsetile_fetch(xxhash Cyan4973/xxHash v0.8.2 HEADERS_ONLY)
    set(XXHASH_INCLUDE_DIR ${fetched_source})
  endif()
  add_library(xxHash::header_only INTERFACE IMPORTED GLOBAL)
  target_include_directories(xxHash::header_only INTERFACE ${XXHASH_INCLUDE_DIR})
  target_compile_definitions(xxHash::header_only INTERFACE XXH_INLINE_ALL)
endfunction()

function(_sparsetile_require_hwy)
  find_package(hwy 1.0.3 QUIET GLOBAL)
  add_library(hwy::header_only INTERFACE IMPORTED GLOBAL)
  if(hwy_FOUND)
    foreach(property INTERFACE_INCLUDE_DIRECTORIES INTERFACE_COMPILE_DEFINITIONS)
      set_property(TARGET hwy::header_only
        PROPERTY ${property} $<TARGET_PROPERTY:hwy::hwy,${property}>)
    endforeach()
  else()
    _sparsetile_fetch(hwy google/highway 1.0.7 HEADERS_ONLY)
    target_include_directories(hwy::header_only INTERFACE ${fetched_source})
  endif()
endfunction()

function(_sparsetile_require_OpenMP)
  find_package(OpenMP REQUIRED COMPONENTS CXX GLOBAL)
endfunction()

function(_sparsetile_require_nlohmann_json)
  find_package(nlohmann_json 3.10 QUIET GLOBAL)
  if(NOT nlohmann_json_FOUND)
    _sparsetile_fetch(nlohmann_json nlohmann/json v3.11.3)
  endif()
endfunction()

function(_sparsetile_require_CLI11)
  find_package(CLI11 2.1 QUIET GLOBAL)
  if(NOT CLI11_FOUND)
    _sparsetile_fetch(cli11 CLIUtils/CLI11 v2.4.2)
  endif()
endfunction()

function(_sparsetile_require_GTest)
  find_package(GTest 1.11 CONFIG QUIET GLOBAL)
  if(NOT TARGET GTest::gmock)
    _sparsetile_fetch(googletest google/googletest v1.14.0)
  endif()
endfunction()

# Only the tests use Boost, which is too large to fetch.
function(_sparsetile_require_Boost)
  set(Boost_USE_STATIC_LIBS ON)
  find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context GLOBAL)
endfunction()

# sparsetile_require(<name>...) makes each dependency's targets visible in every folder:
#
#   fmt      fmt::fmt               nlohmann_json  nlohmann_json::nlohmann_json
#   xxHash   xxHash::header_only    CLI11          CLI11::CLI11
#   hwy      hwy::header_only       GTest          GTest::gtest_main, GTest::gmock
#   OpenMP   OpenMP::OpenMP_CXX     Boost          Boost::context
function(sparsetile_require)
  foreach(name IN LISTS ARGN)
    get_property(required GLOBAL PROPERTY SPARSETILE_REQUIRED)
    if(NOT name IN_LIST required)
      cmake_language(CALL _sparsetile_require_${name})
      set_property(GLOBAL APPEND PROPERTY SPARSETILE_REQUIRED ${name})
    endif()
  endforeach()
endfunction()
