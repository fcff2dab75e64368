/* For the subcommands that run on MPI ranks. */
#ifndef SBP_CLI_RANKS_H
#define SBP_CLI_RANKS_H

#include "cli/cli.h"

#define CLI_TRANSPORT_OPTION                                                                       \
    CLI_OPTION("--transport", "mpi|nccl", "mpi moves host memory, and nccl a GPU's")
#define CLI_TIMEOUT_OPTION                                                                         \
    CLI_OPTION("--timeout", "SECONDS",                                                             \
               "end the job after so long without progress; 600, or 0 for never")

typedef struct cli_ranks cli_ranks;

/* Returns the same status on every rank, or SBP_ERR_COMM. */
typedef sbp_status cli_job(const cli_ranks *ranks, const cli_args *args, sbp_error *err);

/* Starts MPI, with the transport that --transport names, and runs `job` under --timeout. A failure
 * is printed once. Returns the exit status. In a build without MPI, `job` is NULL, and this says
 * what to install. */
int cli_run_on_ranks(const cli_args *args, cli_job *job);

#ifdef SBP_WITH_RUNTIME
#include "sbp/run.h"

struct cli_ranks {
    sbp_comm *comm;
    const sbp_comm_options *options; /* that it was made with */
    int rank, ranks;
};

#define CLI_JOB(job) (job)
#else
#define CLI_JOB(job) NULL
#endif

#endif
