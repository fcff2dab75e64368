#include <stdlib.h>

#include "cli/ranks.h"

#ifdef SBP_WITH_RUNTIME

static sbp_status write_text(FILE *out, const void *text, sbp_error *err)
{
    return fputs(text, out) >= 0 && fflush(out) == 0
               ? SBP_OK
               : cli_fail(err, SBP_ERR_IO, "cannot write the cluster file");
}

static sbp_status calibrate(const cli_ranks *ranks, const cli_args *args, sbp_error *err)
{
    const char *path = cli_value(args, "-o");
    char *text = NULL;
    size_t size = 0;
    FILE *memory = open_memstream(&text, &size);
    sbp_status status = sbp_comm_agree(ranks->comm, memory ? SBP_OK : CLI_OUT_OF_MEMORY(err), err);
    if (status == SBP_OK)
        status = sbp_comm_agree(ranks->comm,
                                ranks->rank == 0 ? cli_check_writable(path, err) : SBP_OK, err);
    if (status == SBP_OK && ranks->rank == 0)
        fprintf(stderr, "measuring %d rank%s\n", ranks->ranks, ranks->ranks == 1 ? "" : "s");
    if (status == SBP_OK)
        status = sbp_calibrate(memory, ranks->comm, err);
    sbp_status saved = SBP_OK;
    bool is_whole = cli_close_memory(memory, &text);
    if (status == SBP_OK && ranks->rank == 0)
        saved =
            is_whole ? cli_save(path ? path : "-", write_text, text, err) : CLI_OUT_OF_MEMORY(err);
    free(text);
    return status == SBP_OK ? sbp_comm_agree(ranks->comm, saved, err) : status;
}

#endif

static int run(const cli_args *args)
{
    return cli_run_on_ranks(args, CLI_JOB(calibrate));
}

static const cli_option option_rows[] = {
    CLI_OPTION("-o", "CLUSTER.yaml", "save the file instead of printing it"),
    CLI_TRANSPORT_OPTION,
    CLI_TIMEOUT_OPTION,
    {0}};

const cli_command cli_calibrate = {
    .name = "calibrate",
    .summary = "Measure products and collectives, and write a cluster file.",
    .examples = "  mpirun -n 8 sbp calibrate -o cluster.yaml\n"
                "  sbp plan config.json --set cluster.from=cluster.yaml\n",
    .options = option_rows,
    .run = run};
