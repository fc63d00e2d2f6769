# Finds the headers of ONNX Runtime (1.25 or later), Highway (1.4 or later), nlohmann's JSON and, for
# x86-64, Xbyak, or fetches pinned ones. To build offline, install them or set ORT_INCLUDE_DIR,
# HWY_INCLUDE_DIR, JSON_INCLUDE_DIR and XBYAK_INCLUDE_DIR.

set(fetched ${PROJECT_SOURCE_DIR}/third_party/include)

# Sets `variable` to the folder with `header`, if its `macro` is at least `least`.
function(find_recent_header variable header macro least)
  find_path(${variable} ${header} HINTS ${fetched}
            PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_CMAKE_FIND_ROOT_PATH)
  if(${variable})
    file(STRINGS ${${variable}}/${header} line REGEX "^#define ${macro} [0-9]+")
    string(REGEX MATCH "[0-9]+$" version "${line}")
    if(NOT version GREATER_EQUAL least)
      unset(${variable} CACHE)
    endif()
  endif()
endfunction()

macro(find_headers)
  find_recent_header(ORT_INCLUDE_DIR onnxruntime_c_api.h ORT_API_VERSION 25)
  find_recent_header(HWY_INCLUDE_DIR hwy/base.h HWY_MINOR 4)
  find_path(XBYAK_INCLUDE_DIR xbyak/xbyak_util.h HINTS ${fetched} ${HWY_INCLUDE_DIR}
            NO_CMAKE_FIND_ROOT_PATH)
  find_path(JSON_INCLUDE_DIR nlohmann/json.hpp HINTS ${fetched} ${HWY_INCLUDE_DIR}
            NO_CMAKE_FIND_ROOT_PATH)
endmacro()

string(REGEX MATCH "^(x86_64|AMD64)$" is_x86 "${CMAKE_SYSTEM_PROCESSOR}")

find_headers()
if(NOT ORT_INCLUDE_DIR OR NOT HWY_INCLUDE_DIR OR NOT JSON_INCLUDE_DIR
   OR (is_x86 AND NOT XBYAK_INCLUDE_DIR))
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/fetch_headers.py ${fetched}
                  COMMAND_ERROR_IS_FATAL ANY)
  find_headers()
endif()
