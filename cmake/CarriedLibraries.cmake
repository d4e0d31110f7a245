# Distributions ship fmt as a shared library only. Our binaries carry a copy, found by a relative
# run path, so a build folder, an install and a wheel all work on another machine.

set(SPARSETILE_CARRIED_DIR ${PROJECT_BINARY_DIR}/lib)
file(MAKE_DIRECTORY ${SPARSETILE_CARRIED_DIR})
# Programs lie one or two folders deep in the build.
set(CMAKE_BUILD_RPATH "$ORIGIN/../lib" "$ORIGIN/../../lib")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Copies those of the targets that are shared libraries into the build folder.
function(sparsetile_carry)
  foreach(target IN LISTS ARGN)
    get_target_property(type ${target} TYPE)
    get_target_property(configurations ${target} IMPORTED_CONFIGURATIONS)
    if(type STREQUAL SHARED_LIBRARY AND configurations)
      list(GET configurations 0 configuration)
      get_target_property(location ${target} IMPORTED_LOCATION_${configuration})
      get_target_property(soname ${target} IMPORTED_SONAME_${configuration})
      file(REAL_PATH ${location} location)
      configure_file(${location} ${SPARSETILE_CARRIED_DIR}/${soname} COPYONLY)
      set_property(GLOBAL APPEND PROPERTY SPARSETILE_CARRIED ${SPARSETILE_CARRIED_DIR}/${soname})
    endif()
  endforeach()
endfunction()

# sparsetile_install(<target> <folder> [EXPORT <set>]) installs a binary with what it carries. In a
# wheel the copies lie beside it; elsewhere they have a folder that shadows no system library.
function(sparsetile_install target folder)
  if(SKBUILD)
    set(carried_folder ${folder})
  else()
    set(carried_folder ${CMAKE_INSTALL_LIBDIR}/sparsetile)
  endif()
  cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE from)
  cmake_path(ABSOLUTE_PATH carried_folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE to)
  cmake_path(RELATIVE_PATH to BASE_DIRECTORY ${from})
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${to}")

  get_property(carried GLOBAL PROPERTY SPARSETILE_CARRIED)
  install(TARGETS ${target} ${ARGN} DESTINATION ${folder})
  install(FILES ${carried} DESTINATION ${carried_folder})
endfunction()
