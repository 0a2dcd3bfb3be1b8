cmake_minimum_required(VERSION 3.24)
project(castiron VERSION 0.1.0 LANGUAGES CXX)

option(CASTIRON_PYTHON "Build the Python module" ON)
option(CASTIRON_TESTS "Build the C++ tests" OFF)
option(CASTIRON_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

include(cmake/dependencies.cmake)
include(cmake/embed.cmake)

add_library(castiron_warnings INTERFACE)
target_compile_options(castiron_warnings INTERFACE -Wall -Wextra -Wno-missing-field-initializers
                                                   $<$<BOOL:${CASTIRON_WERROR}>:-Werror>)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB device_sources CONFIGURE_DEPENDS src/backend/cuda/device/*.cuh)
embed_device_sources(embedded ${device_sources})
add_library(castiron_core STATIC ${sources} ${embedded})
target_include_directories(castiron_core PUBLIC src)
target_link_libraries(castiron_core PUBLIC castiron_dependencies PRIVATE castiron_warnings)

# Code that runs once for each model is optimised lightly, which shortens the build by a third.
set(cold_sources ${sources})
list(FILTER cold_sources INCLUDE REGEX "src/(builder|import|passes|schedule|backend/cuda)/")
set_source_files_properties(${cold_sources} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

if(CASTIRON_PYTHON)
  add_subdirectory(python)
endif()
if(CASTIRON_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
