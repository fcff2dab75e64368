/* For tests that run under mpirun. Their arguments are a mesh and, for that transport, "nccl". With
 * "2of" before the mesh there are ranks for two stages. */
#ifndef SBP_TESTS_SUPPORT_RANKS_H
#define SBP_TESTS_SUPPORT_RANKS_H

#include <stdlib.h>
#include <string.h>

#include "comm/comm.h"
#include "tests/support/support.h"

static struct {
    sbp_comm *comm;
    sbp_comm_options options;
    sbp_mesh mesh;
    const char *mesh_text;
} world = {.options = SBP_COMM_OPTIONS_INIT};

static inline void start_ranks(int argc, char **argv)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* a rank that went on alone would hang the others */
    MPI_Init(&argc, &argv);
    assert_true(argc == 2 || (argc == 3 && strcmp(argv[2], "nccl") == 0));
    world.options.transport = argc == 3 ? SBP_TRANSPORT_NCCL : SBP_TRANSPORT_MPI;
    assert_ok(sbp_comm_create(&world.comm, MPI_COMM_WORLD, &world.options, &test_error));
    world.mesh_text = strchr(argv[1], 'f') ? strchr(argv[1], 'f') + 1 : argv[1];
    world.mesh = mesh_of(world.mesh_text);
    if (world.comm && world.comm->rank != 0)
        assert_non_null(freopen("/dev/null", "w", stdout));
}

static inline int stop_ranks(int failures)
{
    sbp_comm_free(world.comm);
    MPI_Finalize();
    return failures;
}

#endif
