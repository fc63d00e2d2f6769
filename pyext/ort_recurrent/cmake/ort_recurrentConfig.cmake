# The CMake package of ort-recurrent. The target `ort_recurrent::ort_recurrent` gives the C API for
# streams; add ONNX Runtime's own headers and library yourself. `ort_recurrent_REWRITE_LIBRARY` is
# the path to register for the whole graph pass.

get_filename_component(_package "${CMAKE_CURRENT_LIST_DIR}/.." ABSOLUTE)
set(ort_recurrent_REWRITE_LIBRARY "${_package}/libort_recurrent_rewrite${CMAKE_SHARED_LIBRARY_SUFFIX}")

if(NOT TARGET ort_recurrent::ort_recurrent)
  add_library(ort_recurrent::ort_recurrent SHARED IMPORTED)
  set_target_properties(ort_recurrent::ort_recurrent PROPERTIES
    IMPORTED_LOCATION "${_package}/libort_recurrent${CMAKE_SHARED_LIBRARY_SUFFIX}"
    IMPORTED_IMPLIB "${_package}/libort_recurrent${CMAKE_IMPORT_LIBRARY_SUFFIX}"
    INTERFACE_INCLUDE_DIRECTORIES "${_package}/include")
endif()
unset(_package)
