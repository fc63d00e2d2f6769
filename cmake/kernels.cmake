# The library `kernels`: one source, compiled for each instruction set that csrc/kernels/cpu.cc lists.

include(CheckCXXCompilerFlag)

add_library(kernels STATIC csrc/kernels/cpu.cc)

function(add_instruction_set name)
  add_library(kernels_${name} OBJECT csrc/kernels/target.cc csrc/kernels/array_target.cc)
  target_include_directories(kernels_${name} SYSTEM PRIVATE ${HWY_INCLUDE_DIR})
  # A short loop that straddles two fetch blocks can take half as long again.
  target_compile_options(kernels_${name} PRIVATE ${ARGN} -fno-math-errno -falign-loops=32)
  # A request to unroll is only a hint, and clang warns of each that it has no use for.
  target_compile_options(kernels_${name} PRIVATE $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-pass-failed>)
  target_compile_definitions(kernels_${name} PRIVATE ORT_RECURRENT_TABLE=kTable_${name}
                             ORT_RECURRENT_ARRAY_TABLE=kArrayTable_${name}
                             HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES HWY_IS_DEBUG_BUILD=0)
  # Sanitizers take minutes over each set, which is wasted on those that will not run.
  if(DEFINED ENV{ORT_RECURRENT_TARGET} AND NOT name STREQUAL "$ENV{ORT_RECURRENT_TARGET}")
    target_compile_options(kernels_${name} PRIVATE -fno-sanitize=all)
  endif()
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

if(is_x86)
  target_include_directories(kernels SYSTEM PRIVATE ${XBYAK_INCLUDE_DIR})
  set(avx2 -mavx2 -mfma -mf16c -mbmi -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512vl -mavx512dq -mavx512bw -mavx512cd)
  add_instruction_set(sse2)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512bw ${avx512})
  add_instruction_set(avx512 ${avx512} -mavx512vnni)
  check_cxx_compiler_flag(-mavxvnni has_avxvnni)
  if(has_avxvnni)
    add_instruction_set(avxvnni ${avx2} -mavxvnni)
    target_compile_definitions(kernels PRIVATE ORT_RECURRENT_HAS_AVXVNNI)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  add_instruction_set(neon)
  add_instruction_set(neondot -march=armv8.2-a+dotprod)
else()
  message(FATAL_ERROR "ort-recurrent needs x86-64 or 64-bit Arm, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()
