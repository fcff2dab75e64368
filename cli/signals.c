#include "cli/ranks.h"

#include <stddef.h>

volatile sig_atomic_t cli_stop_wish;
static volatile sig_atomic_t ending_signal;

static void note_signal(int number)
{
    cli_stop_wish = 1;
    if (number != SIGUSR1)
        ending_signal = number;
}

void cli_signals_start(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART},
              NULL);
}

/* Ctrl-C also ends the reader of a pipe, so writing to one must not kill. A launcher and a
 * scheduler may each send SIGTERM, so only a second SIGINT is taken for impatience. */
void cli_signals_catch_all(void)
{
    static const int numbers[] = {SIGTERM, SIGHUP, SIGINT};
    signal(SIGPIPE, SIG_IGN);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        struct sigaction action;
        if (sigaction(numbers[i], NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            continue;
        action = (struct sigaction){.sa_handler = note_signal, .sa_flags = SA_RESTART};
        if (numbers[i] == SIGINT)
            action.sa_flags |= (int)SA_RESETHAND;
        sigaction(numbers[i], &action, NULL);
    }
}

int cli_signals_exit_status(int status)
{
    return status == 0 && ending_signal ? 128 + ending_signal : status;
}
