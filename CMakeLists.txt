cmake_minimum_required(VERSION 3.18)
project(nibbletune LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: nibbletune will use its slower PyTorch reference path.")
  return()
endif()
enable_language(CXX)
if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # It stores AVX registers on a stack that it has not aligned for them, which crashes.
  message(WARNING "GCC cannot build the kernels for Windows: use Visual Studio or clang. "
    "nibbletune will use its slower PyTorch reference path.")
  return()
endif()
include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(WIN32)
  set(CMAKE_SHARED_MODULE_SUFFIX .pyd)
endif()
if(MSVC)
  add_compile_options(/permissive- /bigobj)  # the standard's lambdas and templates, and many of them
  if(CMAKE_CXX_COMPILER_ID STREQUAL MSVC)
    add_compile_options(/Zc:lambda)
  endif()
elseif(MINGW)
  add_link_options(-static)  # Python does not look along PATH for the compiler's own libraries
endif()

# Windows exports only what it is told to: the functions that `interface` marks with NT_EXPORT.
function(export_functions name interface)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${interface})
  file(READ ${interface} source)
  string(REGEX MATCHALL "NT_EXPORT [a-z* ]+ nt_[a-z0-9_]+" functions "${source}")
  list(TRANSFORM functions REPLACE ".* " "")
  list(REMOVE_DUPLICATES functions)
  list(JOIN functions "\n" lines)
  file(CONFIGURE OUTPUT ${name}.def CONTENT "EXPORTS\n${lines}\n")
  target_sources(${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.def)
endfunction()

# Named like extension modules, so that Python's import system finds them. They are opened with
# ctypes and link against neither Python nor torch.
function(add_native_library name interface)
  add_library(${name} MODULE ${ARGN})
  if(WIN32)
    export_functions(${name} ${interface})
  endif()
  set_target_properties(${name} PROPERTIES PREFIX "_")
  install(TARGETS ${name} LIBRARY DESTINATION nibbletune/kernels)
endfunction()

# One library per instruction set: in a shared one, the linker may keep the AVX-512 copy of an
# inline function for every caller.
function(add_kernels name)
  cmake_parse_arguments(ARG "" "" "DEFINES;FLAGS" ${ARGN})
  list(GET ARG_FLAGS -1 newest_flag)
  check_cxx_compiler_flag(${newest_flag} CAN_BUILD_${name})
  if(NOT CAN_BUILD_${name})
    return()
  endif()
  add_native_library(${name} csrc/api.h csrc/attention.cpp csrc/block_codes.cpp csrc/block_rows.cpp
    csrc/blocks.cpp csrc/cached_attention.cpp
    csrc/codes.cpp csrc/convolution.cpp csrc/decoder.cpp csrc/decoder_block.cpp csrc/delta_rule.cpp
    csrc/eight_bit.cpp csrc/matmul.cpp csrc/pointwise.cpp csrc/projections.cpp csrc/quantize.cpp
    csrc/routing.cpp csrc/series.cpp csrc/softmax.cpp csrc/threads.cpp)
  target_compile_definitions(${name} PRIVATE ${ARG_DEFINES})
  target_compile_options(${name} PRIVATE ${ARG_FLAGS})
  target_link_libraries(${name} PRIVATE Threads::Threads)
endfunction()

add_native_library(features csrc/features.cpp csrc/features.cpp)

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")  # a Mac also builds for the other kind of Mac
endif()

# Contracting a * b + c would round decoded scales differently from the reference.
set(exact -ffp-contract=off)

if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  if(MSVC)
    add_kernels(avx2 DEFINES NT_AVX2 FLAGS /arch:AVX2)
    add_kernels(avx512 DEFINES NT_AVX512 FLAGS /arch:AVX512)
  else()
    set(avx2 ${exact} -mfma -mf16c -mavx2)
    set(avx512 ${avx2} -mprfchw -mavx512f -mavx512dq -mavx512bw -mavx512vl)
    set(bf16 ${avx512} -mavx512vnni -mavx512bf16)
    add_kernels(avx2 DEFINES NT_AVX2 FLAGS ${avx2})
    add_kernels(avxvnni DEFINES NT_AVX2 NT_BYTE_DOT FLAGS ${avx2} -mavxvnni)
    add_kernels(avx512 DEFINES NT_AVX512 FLAGS ${avx512})
    add_kernels(avx512vnni DEFINES NT_AVX512 NT_BYTE_DOT FLAGS ${avx512} -mavx512vnni)
    add_kernels(avx512bf16 DEFINES NT_AVX512 NT_BYTE_DOT NT_BF16_DOT FLAGS ${bf16})
    add_kernels(amx DEFINES NT_AVX512 NT_BYTE_DOT NT_BF16_DOT NT_AMX FLAGS ${bf16} -mamx-tile -mamx-bf16)
  endif()
elseif(processor MATCHES "^(aarch64|arm64|ARM64)$" AND NOT MSVC)
  set(neon ${exact})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND neon -fno-schedule-insns)  # hoisted loads push the tile's sums out of registers
  endif()
  add_kernels(neon DEFINES NT_NEON FLAGS ${neon})
  add_kernels(neondot DEFINES NT_NEON NT_BYTE_DOT FLAGS ${neon} -march=armv8.2-a+dotprod)
  add_kernels(neonbf16 DEFINES NT_NEON NT_BYTE_DOT NT_BYTE_MATRICES NT_BF16_DOT
    FLAGS ${neon} -march=armv8.2-a+dotprod+i8mm+bf16)
endif()
