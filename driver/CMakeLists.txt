# Config keys, and the way from a config to a plan: sbp_plan_create().
sbp_folder(USES planner)
