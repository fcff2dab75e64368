# These write docs/sbp.1 and the config's schema. A test holds both files to them.
foreach(tool write_schema write_manual)
  add_executable(${tool} ${tool}.c)
  target_link_libraries(${tool} PRIVATE sbp_cli sbp_static)
endforeach()
