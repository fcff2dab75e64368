# Finds what running needs, and sets SBP_CAN_RUN, SBP_HAS_GPU and SBP_HAS_NVCC.
pkg_check_modules(BPE IMPORTED_TARGET libpcre2-8 libutf8proc) # the fuzzer takes these too
if(NOT SBP_RUNTIME)
  return()
endif()
find_package(MPI COMPONENTS C)
find_package(OpenMP COMPONENTS C)
pkg_check_modules(LIBARCHIVE IMPORTED_TARGET libarchive>=3.4)
if(MPI_C_FOUND AND LIBARCHIVE_FOUND AND BPE_FOUND AND OpenMP_C_FOUND)
  set(SBP_CAN_RUN ON)
else()
  message(NOTICE "Running is left out: it needs libopenmpi-dev, libarchive-dev, "
                 "libpcre2-dev, libutf8proc-dev and OpenMP")
  return()
endif()

include(CheckLanguage)
check_language(CXX)
pkg_check_modules(SENTENCEPIECE IMPORTED_TARGET sentencepiece)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()

if(SBP_GPU AND CMAKE_CXX_COMPILER)
  find_package(CUDAToolkit 12 QUIET)
  include(cmake/nccl.cmake)
endif()
if(TARGET CUDA::cublas AND CUDAToolkit_NVCC_EXECUTABLE AND nccl_can_split AND NCCL_LIBRARY)
  set(SBP_HAS_GPU ON)
else()
  message(NOTICE "GPUs are left out: they need the CUDA Toolkit 12, NCCL 2.18 or later, and g++")
endif()

# The sanitizers see the kernels on the tests' stand-in, and have no use for nvcc's build.
if(SBP_HAS_GPU AND NOT SBP_SANITIZE)
  # Code for Ampere and Hopper; later GPUs compile the last one's PTX when they load it.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90a-real 90-virtual CACHE STRING "The GPUs to build kernels for")
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  enable_language(CUDA)
  set(SBP_HAS_NVCC ON)
endif()
