cmake_minimum_required(VERSION 3.18...3.31)
project(arena_broker LANGUAGES CXX)

set(ARENA_SANITIZE "" CACHE STRING "The sanitizers to build with, as for -fsanitize")
option(ARENA_CHECKED "Assert the heap's invariants after every operation" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS core/native/*.cpp core/native/*/*.cpp)
if(ARENA_SANITIZE)
  add_compile_options(-fsanitize=${ARENA_SANITIZE} -fno-sanitize-recover=all -g1 -O1)
  add_link_options(-fsanitize=${ARENA_SANITIZE})
  nanobind_add_module(_native NOMINSIZE NOSTRIP ${sources})
else()
  nanobind_add_module(_native NOMINSIZE LTO ${sources})
endif()
target_include_directories(_native PRIVATE core/native kernels/arena_kernels)
target_include_directories(_native SYSTEM PRIVATE ${NB_DIR}/ext/robin_map/include)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE rt)  # timers, before glibc 2.34
if(ARENA_CHECKED)
  target_compile_definitions(_native PRIVATE ARENA_CHECKED)
endif()

install(TARGETS _native LIBRARY DESTINATION arena_core)
install(FILES cli/arena_cli/startup/arena_broker_run.pth DESTINATION .)
