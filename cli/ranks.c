#include "cli/ranks.h"

#include <stdlib.h>
#include <strings.h>

#ifdef SBP_WITH_RUNTIME

static sbp_status read_options(sbp_comm_options *options, const cli_args *args, sbp_error *err)
{
    const char *name = cli_value(args, "--transport", 0);
    if (name && strcasecmp(name, "nccl") == 0)
        options->transport = SBP_TRANSPORT_NCCL;
    else if (name && strcasecmp(name, "mpi") != 0)
        return cli_fail(err, SBP_ERR_INPUT, "there is no transport \"%s\"; use mpi or nccl", name);
    return SBP_OK;
}

int cli_run_on_ranks(const cli_args *args, cli_job *job)
{
    cli_ranks ranks = {0};
    sbp_comm_options options = SBP_COMM_OPTIONS_INIT;
    sbp_error err;
    int provided = 0;
    setenv("OMPI_MCA_ess_singleton_isolated", "1", 0); /* without mpirun, start no daemon */
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided); /* the BLAS has threads */
    MPI_Comm_rank(MPI_COMM_WORLD, &ranks.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks.ranks);
    sbp_status status = read_options(&options, args, &err);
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
    fputs("sbp: this build only plans, as pip's always does; install Open MPI and OpenBLAS "
          "(libopenmpi-dev, "
          "libopenblas-dev) and build with CMake\n",
          stderr);
    return CLI_BAD_USAGE;
}

#endif
