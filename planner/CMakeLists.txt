# From a request to a plan: costs, reshards, the solver, layouts, the schedule and the search.
sbp_folder(USES models)
target_link_libraries(sbp_planner PRIVATE Threads::Threads)
