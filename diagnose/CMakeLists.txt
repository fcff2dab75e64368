# Why a config has no plan, and what another framework's log means.
sbp_folder(USES driver)
