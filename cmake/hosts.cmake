# The libraries that bring the graph pass to programs that are not Python.

# Native hosts key the cache by this, since they cannot ask Python which release it is.
file(GLOB_RECURSE all_sources RELATIVE ${PROJECT_SOURCE_DIR} pyext/ort_recurrent/*.py csrc/*.cc csrc/*.h)
set(build_id "")
foreach(source IN LISTS all_sources)
  file(SHA256 ${PROJECT_SOURCE_DIR}/${source} digest)
  string(SHA256 build_id "${build_id} ${source} ${digest}")
endforeach()
set_property(SOURCE csrc/hosts/resolver.cc PROPERTY COMPILE_DEFINITIONS ORT_RECURRENT_BUILD="${build_id}")
if(ORT_RECURRENT_EDITABLE)
  set_property(SOURCE csrc/hosts/settings.cc
               PROPERTY COMPILE_DEFINITIONS ORT_RECURRENT_CHECKOUT_PYTHON="${Python_EXECUTABLE}")
endif()

file(GLOB host_sources CONFIGURE_DEPENDS csrc/hosts/*.cc)
if(NOT CMAKE_SYSTEM_NAME STREQUAL Linux)
  list(FILTER host_sources EXCLUDE REGEX "wrapped_api.cc$")
endif()
add_library(ort_recurrent_rewrite SHARED ${host_sources})
target_link_libraries(ort_recurrent_rewrite PRIVATE ort_recurrent ${CMAKE_DL_LIBS})
if(is_x86)
  target_include_directories(ort_recurrent_rewrite SYSTEM PRIVATE ${XBYAK_INCLUDE_DIR})
endif()
add_ort_library(ort_recurrent_rewrite)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_library(ort_recurrent_preload SHARED csrc/preload/preload.cc)
  # It enters every process, so it must bring in nothing but libc. A jump to dlsym would change
  # what RTLD_NEXT means.
  target_compile_options(ort_recurrent_preload PRIVATE -fno-exceptions -fno-sanitize=all
                         -fno-optimize-sibling-calls)
  target_link_options(ort_recurrent_preload PRIVATE -fno-sanitize=all LINKER:--as-needed)
  target_link_libraries(ort_recurrent_preload PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS ort_recurrent_preload LIBRARY DESTINATION .)
endif()
