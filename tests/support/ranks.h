/* For tests that run under mpirun, with their mesh as the one argument. */
#ifndef SBP_TESTS_SUPPORT_RANKS_H
#define SBP_TESTS_SUPPORT_RANKS_H

#include <stdlib.h>

#include "comm/comm.h"
#include "tests/support/support.h"

static struct {
    sbp_comm *comm;
    sbp_mesh mesh;
    const char *mesh_text;
} world;

static inline void start_ranks(int argc, char **argv)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* a rank that went on alone would hang the others */
    MPI_Init(&argc, &argv);
    assert_int_equal(argc, 2);
    assert_ok(sbp_comm_create(&world.comm, MPI_COMM_WORLD, &test_error));
    world.mesh_text = argv[1];
    world.mesh = mesh_of(argv[1]);
    if (world.comm->rank != 0)
        assert_non_null(freopen("/dev/null", "w", stdout));
}

static inline int stop_ranks(int failures)
{
    sbp_comm_free(world.comm);
    MPI_Finalize();
    return failures;
}

#endif
