#include "cli/ranks.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

#ifdef SBP_WITH_RUNTIME

enum { USUAL_TIMEOUT_S = 600, TRANSPORTS_GRACE_S = 10 };

static sbp_status read_options(sbp_comm_options *options, const cli_args *args, sbp_error *err)
{
    const char *name = cli_value(args, "--transport");
    const char *timeout = cli_value(args, "--timeout");
    char *end = NULL;
    double timeout_s = timeout ? strtod(timeout, &end) : USUAL_TIMEOUT_S;
    if (args->refusal)
        return (*err = *args->refusal).status;
    if (name && strcasecmp(name, "nccl") == 0)
        options->transport = SBP_TRANSPORT_NCCL;
    else if (name && strcasecmp(name, "mpi") != 0)
        return CLI_BAD_INPUT(err, "there is no transport \"%s\"; use mpi or nccl", name);
    if (timeout && (*end || !(timeout_s >= 0)))
        return CLI_BAD_INPUT(err, "--timeout %s: give a number of seconds, or 0 for no limit",
                             timeout);
    options->heartbeat = cli_watchdog_feed;
    options->timeout_s = timeout_s > 0 ? timeout_s + TRANSPORTS_GRACE_S : INFINITY;
    return timeout_s > 0 ? cli_watchdog_start(timeout_s, err) : SBP_OK;
}

/* Before there is an sbp_comm, a failure is shared by the simplest means. */
static sbp_status agree_to_start(const cli_ranks *ranks, const cli_args *args, sbp_status status,
                                 sbp_error *err)
{
    char first[32] = "";
    snprintf(first, sizeof first, "%s", args->command);
    MPI_Bcast(first, sizeof first, MPI_CHAR, 0, MPI_COMM_WORLD);
    if (status == SBP_OK && strcmp(first, args->command) != 0)
        status = CLI_BAD_INPUT(err, "rank %d runs sbp %s, and rank 0 sbp %s; start all ranks alike",
                               ranks->rank, args->command, first);
    int failed = status == SBP_OK ? ranks->ranks : ranks->rank;
    MPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (failed == ranks->ranks)
        return SBP_OK;
    MPI_Bcast(err, sizeof *err, MPI_BYTE, failed, MPI_COMM_WORLD);
    return err->status;
}

int cli_run_on_ranks(const cli_args *args, cli_job *job)
{
    sbp_comm_options options = SBP_COMM_OPTIONS_INIT;
    cli_ranks ranks = {.options = &options};
    sbp_error err = {0};
    int provided = 0;
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0); /* without mpirun, start no daemon */
    sbp_status status = read_options(&options, args, &err);
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided); /* other threads call no MPI */
    MPI_Comm_rank(MPI_COMM_WORLD, &ranks.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks.ranks);
    cli_watchdog_set_rank(ranks.rank);
    status = agree_to_start(&ranks, args, status, &err);
    if (status == SBP_OK)
        status = sbp_comm_create(&ranks.comm, MPI_COMM_WORLD, &options, &err);
    if (status == SBP_OK)
        status = job(&ranks, args, &err);
    if (status == SBP_ERR_COMM) /* the other ranks may be waiting, and will never hear of it */
        MPI_Abort(MPI_COMM_WORLD, cli_finish(status, &err));
    if (ranks.rank == 0)
        cli_finish(status, &err);
    sbp_comm_free(ranks.comm);
    MPI_Finalize();
    return cli_exit_status(status);
}

#else

int cli_run_on_ranks(const cli_args *args, cli_job *job)
{
    (void)args;
    (void)job;
    fputs("sbp: this build only plans, as pip's always does; install libopenmpi-dev, "
          "libarchive-dev, libpcre2-dev and libutf8proc-dev, and build with CMake\n",
          stderr);
    return CLI_BAD_USAGE;
}

#endif
