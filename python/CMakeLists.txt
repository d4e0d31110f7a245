find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --includedir --dlpack-includedir
  OUTPUT_VARIABLE ffi_includes OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "\n" ";" ffi_includes "${ffi_includes}")

# Only apache-tvm-ffi's stable C interface is used, and it is not linked: importing tvm_ffi
# provides its symbols. So the wheel runs with whichever version an engine has pinned.
file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
add_library(sparsetile_python MODULE ${binding_sources})
target_include_directories(sparsetile_python SYSTEM PRIVATE ${ffi_includes})
target_link_libraries(sparsetile_python PRIVATE sparsetile_static)
target_link_options(sparsetile_python PRIVATE LINKER:--gc-sections LINKER:--exclude-libs,ALL)

if(SKBUILD)
  sparsetile_install(sparsetile_python sparsetile/lib)
  sparsetile_install(sparsetile_cli sparsetile/lib)
  # A machine without a compiler may have no OpenMP runtime.
  if(OpenMP_gomp_LIBRARY)
    file(REAL_PATH ${OpenMP_gomp_LIBRARY} gomp)
    install(FILES ${gomp} DESTINATION sparsetile/lib RENAME libgomp.so.1)
  endif()
endif()
