# Builds the CPU kernels, and the CUDA ones where there is a GPU and nvcc. Under pip, kernels that
# the compiler cannot build are left out, and sunformer runs on XLA.
cmake_minimum_required(VERSION 3.18)
project(sunformer LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER OR WIN32)
  message(WARNING "No GCC or Clang was found: installing sunformer without its native kernels.")
  return()
endif()
enable_language(CXX)
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-std=c++20 has_cxx20)
if(NOT has_cxx20)
  message(WARNING "The compiler lacks C++20: installing sunformer without its native kernels.")
  return()
endif()

if(NOT XLA_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
    OUTPUT_VARIABLE jaxlib OUTPUT_STRIP_TRAILING_WHITESPACE)
  set(XLA_INCLUDE "${jaxlib}/include")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno>")

set(source sunformer/ops/native)

# No probe foresees all that a compiler, its library or its assembler may lack. So under pip, a
# library is built by the install step, which can go on without it. Plain CMake stops at an error.
if(SKBUILD)
  set(deferred EXCLUDE_FROM_ALL)
endif()
function(install_if_it_builds target)
  install(CODE "
    execute_process(
      COMMAND \"${CMAKE_COMMAND}\" --build \"${CMAKE_BINARY_DIR}\" --target ${target}
              --config \"$<CONFIG>\"
      RESULT_VARIABLE failed)
    if(failed)
      message(WARNING \"The compiler cannot build the ${target}: installing without them.\")
      file(REMOVE \"$<TARGET_FILE:${target}>\")  # of an earlier build
    endif()")
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION ${source} OPTIONAL)
endfunction()

add_library(kernels MODULE ${deferred} ${source}/attention_ffi.cc ${source}/decoding_ffi.cc
            ${source}/comm_ffi.cc ${source}/layers_ffi.cc ${source}/matmul_ffi.cc
            ${source}/timestamps_ffi.cc ${source}/dispatch.cc)
set_target_properties(kernels PROPERTIES OUTPUT_NAME sunformer_kernels SUFFIX .so)
set_source_files_properties(${source}/comm_ffi.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_include_directories(kernels SYSTEM PRIVATE "${XLA_INCLUDE}")

# A copy of these files for each instruction set. dispatch.cc chooses among them at run time.
function(add_isa name files)
  list(TRANSFORM files PREPEND ${source}/)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${files})
  target_compile_definitions(${name} PRIVATE SUNFORMER_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_compile_definitions(kernels PRIVATE SUNFORMER_HAS_${name})
  target_link_libraries(kernels PRIVATE ${name})
endfunction()

set(both kernels.cc int8_kernels.cc)
add_isa(baseline "${both}")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_isa(avx2 "${both}" ${avx2})
  add_isa(avx512 "${both}" ${avx512})
  add_isa(avx512_vnni int8_kernels.cc ${avx512} -mavx512vnni)
  add_isa(avx512_bf16 kernels.cc ${avx512} -mavx512bf16)
  check_cxx_compiler_flag(-mavxvnni has_avx_vnni)
  if(has_avx_vnni)
    add_isa(avx2_vnni int8_kernels.cc ${avx2} -mavxvnni)
  endif()
  check_cxx_compiler_flag(-mamx-int8 has_amx)
  if(has_amx AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_isa(amx "${both}" ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-int8 -mamx-bf16)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64 AND CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_isa(arm_dot int8_kernels.cc -march=armv8.2-a+dotprod)
endif()

install_if_it_builds(kernels)

# SUNFORMER_CUDA=1 in the environment builds the CUDA kernels with no GPU in sight, and 0 never does.
find_program(nvidia_smi nvidia-smi)
if(DEFINED ENV{SUNFORMER_CUDA})
  set(wants_cuda $ENV{SUNFORMER_CUDA})
  unset(deferred)  # they were asked for, so an error stops the install
elseif(nvidia_smi)
  check_language(CUDA)
  set(wants_cuda ${CMAKE_CUDA_COMPILER})
endif()
if(NOT wants_cuda)
  return()
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "nvcc is older than 12: installing sunformer without its CUDA kernels.")
  return()
endif()

# Ampere and Ada run sm_80's code, and cards after Hopper compile its PTX.
set(CUDA_TARGETS "arch=compute_80,code=[sm_80,compute_80];arch=compute_80,code=sm_90"
    CACHE STRING "Values of nvcc's -gencode")
list(TRANSFORM CUDA_TARGETS PREPEND -gencode=)
file(GLOB cuda_sources sunformer/ops/cuda/*.cu)
list(FILTER cuda_sources EXCLUDE REGEX "/cublaslt.cu$")
function(add_cuda_library target file)
  add_library(${target} MODULE ${deferred} ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${file} SUFFIX .so
                        CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${target} SYSTEM PRIVATE "${XLA_INCLUDE}")
  target_compile_options(${target} PRIVATE ${CUDA_TARGETS} --threads=2 --expt-relaxed-constexpr)
  install_if_it_builds(${target})
endfunction()
add_cuda_library(cuda_kernels sunformer_cuda ${cuda_sources})

# A library of its own, so that the kernels need no cuBLAS. A toolkit may lack that, and then
# CMAKE_PREFIX_PATH can name the folder nvidia/cu13 that came with JAX.
string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})
find_path(CUBLASLT_INCLUDE cublasLt.h HINTS ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
find_library(CUBLASLT NAMES libcublasLt.so.${cuda_major}
             HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
if(CUBLASLT_INCLUDE AND CUBLASLT)
  add_cuda_library(cublaslt_call sunformer_cublaslt sunformer/ops/cuda/cublaslt.cu)
  target_include_directories(cublaslt_call SYSTEM PRIVATE "${CUBLASLT_INCLUDE}")
  target_link_libraries(cublaslt_call PRIVATE "${CUBLASLT}")
endif()
