# Builds the C example. docs/other-languages.md gives the command.
cmake_minimum_required(VERSION 3.20)
project(examples C)

find_package(ort_recurrent CONFIG REQUIRED)
find_path(ORT_INCLUDE_DIR onnxruntime_c_api.h PATH_SUFFIXES onnxruntime REQUIRED)
find_library(ORT_LIBRARY onnxruntime REQUIRED)

add_executable(voice_detection voice_detection.c)
target_include_directories(voice_detection PRIVATE ${ORT_INCLUDE_DIR})
target_link_libraries(voice_detection PRIVATE ort_recurrent::ort_recurrent ${ORT_LIBRARY})
