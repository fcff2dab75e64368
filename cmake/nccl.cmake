# Finds NCCL: under NCCL_ROOT, with the toolkit, in the system, or else among pip's packages, which
# have the library only under its versioned name. Sets nccl_can_split if it is new enough.
find_package(Python3 COMPONENTS Interpreter QUIET)
foreach(part include lib)
  if(Python3_FOUND)
    execute_process(COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/pip_folders.py ${part}
                    OUTPUT_VARIABLE pip_${part} OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    string(REPLACE "\n" ";" pip_${part} "${pip_${part}}")
  endif()
endforeach()
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS}
          PATHS ${pip_include} PATH_SUFFIXES include)
if(NCCL_INCLUDE_DIR)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 NAMES_PER_DIR
               HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${NCCL_INCLUDE_DIR}/../lib ${CUDAToolkit_LIBRARY_DIR}
               PATHS ${pip_lib} PATH_SUFFIXES lib)
  file(STRINGS ${NCCL_INCLUDE_DIR}/nccl.h nccl_can_split REGEX ncclCommSplit) # it came with 2.18
endif()
