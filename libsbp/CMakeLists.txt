# Meshes, layouts, ops, signatures, graphs and routes, with the passes for graphs of any source.
sbp_folder()
target_link_libraries(sbp_libsbp PRIVATE m)
