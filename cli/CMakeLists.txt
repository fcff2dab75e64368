# The command, a file for each subcommand. It sees only the public headers.
sbp_folder(EXCEPT main.c)
target_link_libraries(sbp_cli PUBLIC Threads::Threads $<LINK_ONLY:sbp_static>)
if(TARGET sbp_run)
  target_link_libraries(sbp_cli PUBLIC MPI::MPI_C $<LINK_ONLY:sbp_run_static>)
  target_compile_definitions(sbp_cli PRIVATE SBP_WITH_RUNTIME)
endif()

add_executable(sbp_command main.c)
set_target_properties(sbp_command PROPERTIES OUTPUT_NAME sbp)
target_link_libraries(sbp_command PRIVATE sbp_cli)
