# The primitives that kernels are written over, for CPUs and for CUDA.
sbp_folder(USES libsbp EXCEPT "cuda/[^/]*")
target_link_libraries(sbp_device PRIVATE OpenMP::OpenMP_C)
set_source_files_properties(cpu/gemm.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(SBP_HAS_GPU)
  sbp_sources(cuda cuda)
  add_library(sbp_cuda OBJECT ${cuda} copy.c)
  target_include_directories(sbp_cuda SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(sbp_cuda PUBLIC sbp_device ${CMAKE_DL_LIBS})
endif()
if(SBP_HAS_NVCC)
  file(GLOB kernels CONFIGURE_DEPENDS cuda/*.cu)
  add_library(sbp_gpu_kernels OBJECT ${kernels})
  target_link_libraries(sbp_gpu_kernels PRIVATE sbp_device)
  set_target_properties(sbp_gpu_kernels PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                        CUDA_RUNTIME_LIBRARY Shared)
endif()
