cmake_minimum_required(VERSION 3.25)
project(sparsetile VERSION 0.1.0 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(fmt REQUIRED)

add_library(sparsetile_objects OBJECT src/core/tensor.cpp)
target_include_directories(sparsetile_objects PUBLIC include src)
target_link_libraries(sparsetile_objects PUBLIC fmt::fmt)
