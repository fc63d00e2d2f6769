cmake_minimum_required(VERSION 3.20)
project(ort_recurrent CXX)

option(ORT_RECURRENT_PYTHON "Build the Python module" ON)
option(ORT_RECURRENT_EDITABLE "The package stays in its checkout, and belongs to this Python" OFF)
option(ORT_RECURRENT_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_SHARED_LIBRARY_PREFIX lib)  # on Windows too
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# Without contraction, every tile rounds alike and results do not depend on the schedule.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off
                    $<$<BOOL:${ORT_RECURRENT_WERROR}>:-Werror>)
if(WIN32)
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS)
endif()
include_directories(csrc)
include(cmake/headers.cmake)
if(is_x86)
  # gcc would copy a few hundred bytes with `rep movs`, which takes as long as a small kernel.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-mstringop-strategy=libcall>)
endif()
include(cmake/kernels.cmake)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
     csrc/base/*.cc csrc/linear/*.cc csrc/rnn/*.cc csrc/program/*.cc)
add_library(core STATIC ${core_sources})
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC kernels Threads::Threads)

# Our binaries find each other in their own folder.
set(CMAKE_INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>)

# Sets up a library that ORT loads. It links neither ORT nor Python.
function(add_ort_library target)
  target_include_directories(${target} SYSTEM PRIVATE ${ORT_INCLUDE_DIR} ${JSON_INCLUDE_DIR})
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    # ORT would unload it with its last session, and loading it takes longer than a session.
    target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions
                        LINKER:--version-script=${PROJECT_SOURCE_DIR}/csrc/ort/exports.map)
  endif()
  install(TARGETS ${target} LIBRARY DESTINATION . RUNTIME DESTINATION . ARCHIVE DESTINATION .)
endfunction()

file(GLOB ort_sources CONFIGURE_DEPENDS csrc/ort/*.cc csrc/streams/*.cc)
add_library(ort_recurrent SHARED ${ort_sources})
target_include_directories(ort_recurrent PRIVATE pyext/ort_recurrent/include)
target_link_libraries(ort_recurrent PRIVATE core)
add_ort_library(ort_recurrent)

if(UNIX)
  include(cmake/hosts.cmake)
endif()

if(ORT_RECURRENT_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_core NO_EXTRAS pyext/bindings.cc pyext/bound_run.cc pyext/lender.cc
    pyext/pool_rows.cc pyext/stepper.cc)
  target_link_libraries(_core PRIVATE core ort_recurrent)
  install(TARGETS _core LIBRARY DESTINATION .)
endif()

# Built only on request; .ci/ says with which compilers and sanitizers.
if(EXISTS ${PROJECT_SOURCE_DIR}/tests/native)
  foreach(program check fuzz)
    add_executable(${program} EXCLUDE_FROM_ALL tests/native/${program}.cc)
    target_link_libraries(${program} PRIVATE core)
  endforeach()
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
