#include <ctype.h>
#include <stdlib.h>

#include "cli/ranks.h"

/* Reads "0,2,4-7" into a list as long as the mesh is large. */
static sbp_status read_ranks(int **out, const char *flag, const char *text, const sbp_mesh *mesh,
                             sbp_error *err)
{
    long wanted = 1;
    long count = 0;
    for (int a = 0; a < mesh->axes; a++)
        wanted *= mesh->size[a];
    if (!(*out = calloc((size_t)wanted, sizeof **out)))
        return CLI_OUT_OF_MEMORY(err);
    char *at = (char *)text;
    while (isdigit((unsigned char)*at)) {
        long first = strtol(at, &at, 10);
        long last = *at == '-' && isdigit((unsigned char)at[1]) ? strtol(at + 1, &at, 10) : first;
        if (last < first || last > 1L << 30)
            return CLI_BAD_INPUT(err, "%s %s: a range runs upwards, over ranks that exist", flag,
                                 text);
        for (long rank = first; rank <= last && count <= wanted; rank++)
            if (count++ < wanted)
                (*out)[count - 1] = (int)rank;
        at += *at == ',' && at[1];
    }
    if (*at || count != wanted)
        return CLI_BAD_INPUT(err, "%s %s: list the mesh's %ld ranks, as in 0,2,4-7", flag, text,
                             wanted);
    return SBP_OK;
}

typedef struct {
    sbp_config *config;
    int *ranks[2];
} route_inputs;

static sbp_status make_route(sbp_route **out, route_inputs *own, const cli_args *args,
                             sbp_error *err)
{
    static const char *const needed[] = {"--shape", "--mesh", "--from", "--to"};
    static const char *const flags[2][3] = {{"--mesh", "--from", "--ranks"},
                                            {"--to-mesh", "--to", "--to-ranks"}};
    sbp_shape shape;
    sbp_dtype dtype = SBP_FP32;
    sbp_placement placement[2] = {0};
    sbp_layout layout[2];
    for (size_t i = 0; i < sizeof needed / sizeof *needed; i++)
        if (!cli_value(args, needed[i]))
            return CLI_BAD_INPUT(err, "%s is missing; see sbp reshard --help", needed[i]);
    CLI_TRY(sbp_shape_parse(&shape, cli_value(args, "--shape"), err));
    if (cli_value(args, "--dtype"))
        CLI_TRY(sbp_dtype_parse(&dtype, cli_value(args, "--dtype"), err));
    for (int side = 0; side < 2; side++) {
        const char *mesh = cli_value(args, flags[side][0]);
        const char *ranks = cli_value(args, flags[side][2]);
        placement[side] = placement[0];
        if (mesh)
            CLI_TRY(sbp_mesh_parse(&placement[side].mesh, mesh, err));
        if (mesh && side == 1 && placement[0].ranks && !ranks)
            return CLI_BAD_INPUT(err, "with --ranks and --to-mesh, give --to-ranks too");
        if (ranks) {
            CLI_TRY(
                read_ranks(&own->ranks[side], flags[side][2], ranks, &placement[side].mesh, err));
            placement[side].ranks = own->ranks[side];
        }
        CLI_TRY(sbp_layout_parse(&layout[side], cli_value(args, flags[side][1]), err));
    }
    CLI_TRY(cli_load_config(&own->config, args, err));
    return sbp_route_create(out, own->config, &shape, dtype, &placement[0], &layout[0],
                            &placement[1], &layout[1], err);
}

static sbp_status find_route(sbp_route **out, const cli_args *args, sbp_error *err)
{
    route_inputs own = {0};
    sbp_status status = make_route(out, &own, args, err);
    sbp_config_free(own.config);
    free(own.ranks[0]);
    free(own.ranks[1]);
    return status;
}

static sbp_status show(const sbp_route *route, const sbp_trial *trial, const cli_args *args,
                       sbp_error *err)
{
    return sbp_route_write(stdout, route, trial, cli_format(args), err);
}

#ifdef SBP_WITH_RUNTIME
static sbp_status try_route(const cli_ranks *ranks, const cli_args *args, sbp_error *err)
{
    const double seconds = 0.5;
    sbp_route *route = NULL;
    sbp_trial trial = {0};
    sbp_status status = sbp_comm_agree(ranks->comm, find_route(&route, args, err), err);
    if (status == SBP_OK)
        status = sbp_route_try(&trial, ranks->comm, route, seconds, err);
    if (status == SBP_OK)
        status = sbp_comm_agree(ranks->comm,
                                ranks->rank == 0 ? show(route, &trial, args, err) : SBP_OK, err);
    sbp_route_free(route);
    return status == SBP_OK && trial.wrong_elements
               ? cli_fail(err, SBP_ERR_IO, "the result is wrong")
               : status;
}
#endif

static int run(const cli_args *args)
{
    sbp_route *route = NULL;
    sbp_error err;
    if (cli_value(args, "--run"))
        return cli_run_on_ranks(args, CLI_JOB(try_route));
    sbp_status status = cli_value(args, "--transport")
                            ? CLI_BAD_INPUT(&err, "--transport needs --run; to price the route for "
                                                  "GPUs, use --set cluster.device=h100")
                            : find_route(&route, args, &err);
    if (status == SBP_OK)
        status = show(route, NULL, args, &err);
    sbp_route_free(route);
    return cli_finish(status, &err);
}

static const cli_option option_rows[] = {
    CLI_OPTION("--shape", "SHAPE", "the whole tensor's, such as 16,16,16"),
    CLI_OPTION("--mesh", "MESH", "such as 4x2"),
    CLI_OPTION("--from", "LAYOUT", "such as '(S(0), B)' or S0,B"),
    CLI_OPTION("--to", "LAYOUT", "on the target's mesh"),
    CLI_OPTION("--to-mesh", "MESH", "the target's, if it is another"),
    CLI_OPTION("--ranks", "LIST", "the source's, such as 0,2,4-7; else the first ones"),
    CLI_OPTION("--to-ranks", "LIST", "the target's; else the source's, or the first ones"),
    CLI_OPTION("--dtype", "TYPE", "fp32, fp16, bf16, int32, int64 or bytes"),
    CLI_REPEATED("--set", "KEY=VALUE", "a key of the cluster; else it is CPUs in one machine"),
    CLI_SWITCH("--run", "under mpirun: run it, check every element, and time it"),
    CLI_TRANSPORT_OPTION,
    CLI_TIMEOUT_OPTION,
    CLI_SWITCH("--json", "print JSON"),
    {0}};

const cli_command cli_reshard = {
    .name = "reshard",
    .summary = "Show the cheapest route from one layout to another, or run and check it.",
    .examples = "  sbp reshard --shape 16,16,16 --mesh 4x2 --from S2,S0 --to S1,S1 "
                "--set cluster.device=h100\n"
                "  mpirun -n 6 sbp reshard --shape 1000,1000 --mesh 2x2 --from P,S0 --to-mesh 3 "
                "--to-ranks 3-5 --to S1 --run\n",
    .options = option_rows,
    .run = run};
