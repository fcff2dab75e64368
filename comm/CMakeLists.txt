# Runs a reshard's route over a transport: MPI, or NCCL.
sbp_folder(USES device EXCEPT "nccl/[^/]*")
target_link_libraries(sbp_comm PUBLIC MPI::MPI_C PRIVATE ${CMAKE_DL_LIBS})

if(SBP_HAS_GPU)
  sbp_sources(nccl nccl)
  add_library(sbp_nccl OBJECT ${nccl})
  target_include_directories(sbp_nccl SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  target_link_libraries(sbp_nccl PUBLIC sbp_comm sbp_cuda)
endif()
# CUDA and NCCL go into one module beside the program, which loads it on demand.
if(SBP_HAS_NVCC)
  add_library(sbp_gpu MODULE)
  set_target_properties(sbp_gpu PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
                        CUDA_RUNTIME_LIBRARY Shared)
  target_link_libraries(sbp_gpu PRIVATE sbp_nccl sbp_cuda sbp_gpu_kernels sbp_static
                        CUDA::cudart CUDA::cublas ${NCCL_LIBRARY})
  target_link_options(sbp_gpu PRIVATE -Wl,--no-undefined)
endif()
