/* Ends this process when its work stands still. mpirun then ends the other ranks; under a launcher
 * that does not, their own watchdogs do. */
#ifndef SBP_CLI_WATCHDOG_H
#define SBP_CLI_WATCHDOG_H

#include "cli/cli.h"

/* It runs until the process ends. */
sbp_status cli_watchdog_start(double timeout_s, sbp_error *err);

/* Later ranks wait a little longer, so that only one speaks. */
void cli_watchdog_set_rank(int rank);

void cli_watchdog_feed(void *unused);

#endif
