# The CPU kernels: plain shared libraries, one per instruction set, that link neither Python nor torch.
cmake_minimum_required(VERSION 3.18)
project(outsize LANGUAGES CXX)
include(CheckCXXCompilerFlag)

option(OUTSIZE_EMULATE_AVX512 "Also build the AVX-512 shapes from portable code, for tests" OFF)

# On macOS a second OpenMP runtime beside torch's aborts the process, so the kernels use libdispatch there.
if(NOT APPLE)
  find_package(OpenMP)
endif()
file(GLOB sources src/outsize/backend/kernels/native/*.cpp)

function(add_kernels name)
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX "kernels_" SUFFIX ".so" CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wno-psabi ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION outsize/backend/kernels)
endfunction()

add_kernels(baseline) # NEON on Arm, SSE2 on x86-64
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq)
  add_kernels(avx2 ${avx2})
  add_kernels(avx512 ${avx512})
  add_kernels(avx512vnni ${avx512} -mavx512vnni)
  check_cxx_compiler_flag(-mavx512bf16 has_avx512bf16)
  if(has_avx512bf16)
    add_kernels(avx512bf16 ${avx512} -mavx512vnni -mavx512bf16)
    target_compile_definitions(baseline PRIVATE HAVE_AVX512BF16)
  endif()
endif()
if(OUTSIZE_EMULATE_AVX512)
  add_kernels(emulated -DEMULATE_AVX512 -O1)
endif()
