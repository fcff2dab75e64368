set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
find_package(Python3 COMPONENTS Interpreter)

add_library(test_support STATIC support/support.c support/proof.c)
target_include_directories(test_support PUBLIC ${PROJECT_SOURCE_DIR})
set(SBP_ONNX_TESTS /usr/share/libonnx-testdata/data CACHE PATH "ONNX's own test cases")
target_compile_definitions(test_support PUBLIC SBP_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           SBP_ONNX_TESTS="${SBP_ONNX_TESTS}")
target_link_libraries(test_support PUBLIC sbp_static PkgConfig::CMOCKA)

function(sbp_test_program path)
  get_filename_component(name ${path} NAME)
  add_executable(${name} ${path}.c)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(${name} PRIVATE test_support ${ARGN})
endfunction()

# A test is named by its path, so `ctest -R ^planner/` runs a folder.
function(sbp_test path)
  get_filename_component(program ${path} NAME)
  sbp_test_program(${path} ${ARGN})
  add_test(NAME ${path} COMMAND ${program})
endfunction()

sbp_test(libsbp/test_layout)
sbp_test(libsbp/test_number)
sbp_test(libsbp/test_signatures)
sbp_test(libsbp/test_ops)
sbp_test(libsbp/test_graph)
sbp_test(models/test_t5)
sbp_test(models/test_transformers)
sbp_test(planner/test_solver)
sbp_test(planner/test_solve_api)
sbp_test(planner/test_router)
sbp_test(planner/test_plan)
sbp_test(planner/test_pipeline)
sbp_test(planner/test_estimate)
sbp_test(planner/test_out_of_memory -Wl,--wrap=calloc,--wrap=realloc)
sbp_test(driver/test_config)
sbp_test(report/test_plan_file)
sbp_test(diagnose/test_log)
sbp_test(formats/test_safetensors)
sbp_test_program(report/hostile_page)
if(SBP_READS_ONNX)
  sbp_test(models/test_import_values)
endif()

# mpi_test(PATH MESH [nccl]). With `nccl`, the program loads the module of the stand-in. A MESH of
# 2of3x2 is two stages of 3x2.
function(mpi_test path mesh)
  get_filename_component(program ${path} NAME)
  string(REGEX REPLACE "x|of" * product ${mesh})
  math(EXPR ranks ${product})
  string(JOIN _ name ${ARGV})
  add_test(NAME ${name} COMMAND ${PROJECT_SOURCE_DIR}/scripts/mpirun.sh -n ${ranks}
                                $<TARGET_FILE:${program}> ${mesh} ${ARGN})
  set_tests_properties(${name} PROPERTIES PROCESSORS ${ranks})
  if(program MATCHES "^test_(training|decoders)$")
    set_property(TEST ${name} PROPERTY WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endif()
  if(ARGN)
    set_property(TEST ${name} PROPERTY ENVIRONMENT SBP_GPU_MODULE=$<TARGET_FILE:fake_gpu_module>)
  endif()
endfunction()

function(reshard_tests)
  foreach(mesh 2 2x2 3x2 2x2x2)
    mpi_test(comm/test_every_pair ${mesh} ${ARGN})
  endforeach()
  mpi_test(comm/test_reshard 2 ${ARGN})
  mpi_test(comm/test_reshard 8 ${ARGN})
endfunction()

if(TARGET sbp_run)
  sbp_test(runtime/test_kernels sbp_run_static)
  sbp_test(runtime/test_attention sbp_run_static)
  sbp_test(runtime/test_data sbp_run_static)
  sbp_test(runtime/test_bpe sbp_run_static)
  sbp_test_program(runtime/print_ids sbp_run_static)
  sbp_test_program(runtime/test_checkpoint sbp_run_static
                   -Wl,--wrap=pwrite,--wrap=fsync,--wrap=mkdir,--wrap=rename,--wrap=symlink,--wrap=unlink,--wrap=statvfs)
  mpi_test(runtime/test_checkpoint 1)
  sbp_test_program(runtime/test_training sbp_run_static -Wl,--wrap=sbp_alloc,--wrap=posix_memalign)
  sbp_test_program(runtime/test_decoders sbp_run_static -Wl,--wrap=sbp_alloc,--wrap=posix_memalign)
  sbp_test_program(runtime/test_pitfalls sbp_run_static)
  mpi_test(runtime/test_pitfalls 2)
  add_executable(sbp_counted ${PROJECT_SOURCE_DIR}/cli/main.c support/counted_clock.c)
  set_target_properties(sbp_counted PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(sbp_counted PRIVATE sbp_cli -Wl,--wrap=nanosleep,--wrap=sbp_trainer_step)
  foreach(mesh 1 2 3 4 2x2 3x2 2x2x2 2of1 3of1 2of2 3of2 2of2x2)
    mpi_test(runtime/test_training ${mesh})
    mpi_test(runtime/test_decoders ${mesh})
  endforeach()
  set_tests_properties(runtime/test_training_3 runtime/test_training_4 runtime/test_training_3x2
                       runtime/test_training_2x2x2 runtime/test_training_3of2 runtime/test_training_2of2x2
                       PROPERTIES LABELS long)

  set_property(TEST runtime/test_training_2of2 runtime/test_training_3of2 runtime/test_training_2of2x2
               PROPERTY ENVIRONMENT SBP_TEST_SEEDS=$<IF:$<BOOL:${SBP_SANITIZE}>,2,8>)

  add_library(reshard_check STATIC comm/check.c)
  target_link_libraries(reshard_check PUBLIC test_support sbp_run_static)
  sbp_test_program(comm/test_every_pair reshard_check)
  sbp_test_program(comm/test_reshard reshard_check -Wl,--wrap=sbp_alloc)
  sbp_test_program(comm/test_large reshard_check)
  reshard_tests()
  mpi_test(comm/test_large 3)
  set_tests_properties(comm/test_large_3 comm/test_every_pair_2x2x2 PROPERTIES LABELS long)
endif()

# The module's own objects and kernel sources, with the stand-in in place of CUDA, cuBLAS and NCCL.
if(SBP_HAS_GPU)
  sbp_sources(stand_in fake_gpu)
  list(FILTER stand_in EXCLUDE REGEX "/test_[^/]*$")
  add_library(fake_gpu SHARED ${stand_in})
  set_target_properties(fake_gpu PROPERTIES C_VISIBILITY_PRESET default)
  target_include_directories(fake_gpu PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(fake_gpu SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
  target_link_libraries(fake_gpu PUBLIC MPI::MPI_C m)
  file(GLOB kernels CONFIGURE_DEPENDS fake_gpu/kernels/*.cc)
  add_library(fake_gpu_module MODULE ${kernels})
  set_target_properties(fake_gpu_module PROPERTIES CXX_STANDARD 17 CXX_VISIBILITY_PRESET hidden)
  target_include_directories(fake_gpu_module BEFORE PRIVATE fake_gpu/include)
  # The kernels read memory as packs of elements, as CUDA allows.
  target_compile_options(fake_gpu_module PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)
  target_link_libraries(fake_gpu_module PRIVATE sbp_nccl sbp_cuda sbp_static fake_gpu -Wl,--no-undefined)
  sbp_test_program(fake_gpu/test_fake_gpu reshard_check fake_gpu)
  mpi_test(fake_gpu/test_fake_gpu 2 nccl)
  sbp_test_program(device/test_gpu_kernels sbp_run_static)
  mpi_test(device/test_gpu_kernels 1 nccl)
  sbp_test_program(fake_gpu/test_step sbp_run_static fake_gpu)
  mpi_test(fake_gpu/test_step 2 nccl)
  mpi_test(runtime/test_training 2 nccl)
  mpi_test(runtime/test_training 2of2 nccl)
  mpi_test(runtime/test_decoders 2 nccl)
  mpi_test(runtime/test_decoders 2of1 nccl)
  if(SBP_SANITIZE)
    mpi_test(runtime/test_training 1 nccl)
    mpi_test(runtime/test_training 2x2 nccl)
  endif()
  reshard_tests(nccl)
  mpi_test(comm/test_large 2 nccl)
  set_tests_properties(comm/test_large_2_nccl comm/test_every_pair_2x2x2_nccl
                       runtime/test_training_2of2_nccl PROPERTIES LABELS long)
  set(stand_in_module SBP_STAND_IN=$<TARGET_FILE:fake_gpu_module>)
endif()

# The Python tests drive the command. Each lies in the folder whose job it tests.
if(Python3_FOUND)
  file(GLOB scripts CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.py)
  list(FILTER scripts EXCLUDE REGEX ^frameworks/) # scripts/check-frameworks.sh runs them
  if(NOT SBP_READS_ONNX OR NOT SBP_EXPAT_FOUND)
    list(REMOVE_ITEM scripts models/test_import.py)
  endif()
  if(NOT TARGET sbp_run)
    list(FILTER scripts EXCLUDE REGEX "^(device|comm|runtime)/")
  endif()
  if(SBP_SANITIZE) # Python cannot load a sanitized library
    list(FILTER scripts EXCLUDE REGEX ^python/)
  endif()
  foreach(script ${scripts})
    add_test(NAME ${script} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
             COMMAND ${CMAKE_COMMAND} -E env SBP_BIN=${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
                     SBP_LIBRARY=$<TARGET_FILE:sbp> ${stand_in_module}
                     ${Python3_EXECUTABLE} -B -m unittest -v tests/${script})
  endforeach()
  set_tests_properties(planner/test_four_axes.py planner/test_clusters.py PROPERTIES LABELS long)
endif()

get_directory_property(all_tests TESTS)
set_property(TEST ${all_tests} PROPERTY TIMEOUT 1800) # only against a hang
# Tests share cores, where threads that spin make training ten times slower. And Open MPI would probe
# for networks at each start.
set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT
             OMP_WAIT_POLICY=passive OMPI_MCA_pml=ob1)
if(SBP_SANITIZE)
  set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT
    LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/open_mpi.supp:print_suppressions=0)
endif()
