# What `cmake --install` gives to find_package(sparsetile).

include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sparsetile)
sparsetile_install(sparsetile_shared ${CMAKE_INSTALL_LIBDIR} EXPORT sparsetile)
install(DIRECTORY include/sparsetile TYPE INCLUDE)
install(EXPORT sparsetile
  NAMESPACE sparsetile:: FILE sparsetile-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(sparsetile-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/sparsetile-config-version.cmake DESTINATION ${package_folder})
