cmake_minimum_required(VERSION 3.21)
project(regraft LANGUAGES NONE)

# Without these tools the package still installs, and runs on its PyTorch kernels.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: regraft is built without its native kernels.")
  return()
endif()
enable_language(CXX)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(MSVC OR NOT Python_Development.Module_FOUND)
  message(WARNING "regraft's native kernels need GCC or Clang, and Python's headers. Building without them.")
  return()
endif()

find_package(nanobind CONFIG REQUIRED)
# A second OpenMP runtime in the process aborts on macOS, and elsewhere fights torch's for the cores.
if(NOT APPLE)
  find_package(OpenMP COMPONENTS CXX)
endif()
set(CMAKE_CXX_STANDARD 17)
set(SOURCES regraft/kernels/cpu/csrc)

# Each level is a module of its own, so the linker cannot put one level's inline functions into another.
function(add_level name lanes)
  add_library(kernels_${name} OBJECT ${SOURCES}/program.cpp)
  set_target_properties(kernels_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(kernels_${name} PRIVATE REGRAFT_LANES=${lanes})
  target_compile_options(kernels_${name} PRIVATE
    -O3 -Wall -Wno-psabi -ffp-contract=off -fno-math-errno -fno-strict-aliasing ${ARGN}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 raises it in its own AVX-512 header
  nanobind_add_module(_${name} ${SOURCES}/binding.cpp)
  target_compile_definitions(_${name} PRIVATE REGRAFT_MODULE=_${name})
  target_link_libraries(_${name} PRIVATE kernels_${name})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(kernels_${name} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS _${name} LIBRARY DESTINATION regraft/kernels/cpu)
endfunction()

add_level(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_level(avx2 8 -mavx2 -mfma -mf16c)
  set(AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma)
  add_level(avx512f 16 ${AVX512})
  add_level(avx512 16 ${AVX512} -mavx512bf16 -mavx512vnni)
endif()
