/* Signals ask a run to save and stop after its step. */
#ifndef SBP_CLI_SIGNALS_H
#define SBP_CLI_SIGNALS_H

#include <signal.h>

extern volatile sig_atomic_t cli_stop_wish;

/* Catches SIGUSR1. Until there is something to lose, the others end the process as usual. */
void cli_signals_start(void);

/* Catches SIGTERM, SIGHUP and a first SIGINT too, unless they are ignored, as under nohup. */
void cli_signals_catch_all(void);

/* After one of those three, a run that went well gives 128 and its number, as a shell would. */
int cli_signals_exit_status(int status);

#endif
