/* Turns a matrix that is split by rows into one that is split by columns.
 *
 *     mpirun -n 3 build/bin/reshard
 */
#include <stdio.h>

#include "sbp/run.h"

enum { ROWS = 5, COLUMNS = 7 };

static void print_shard(int rank, const sbp_shard *shard, const float *values)
{
    int first = (int)shard->start[1];
    int count = (int)shard->shape.extent[1];
    if (count > 0)
        printf("rank %d has columns %d to %d: %g ... %g\n", rank, first, first + count - 1,
               values[0], values[ROWS * count - 1]);
}

int main(int argc, char **argv)
{
    int rank = 0;
    sbp_placement all = {.mesh.axes = 1};
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &all.mesh.size[0]);

    const sbp_shape shape = {2, {ROWS, COLUMNS}};
    const sbp_layout by_rows = {1, {0}};    /* (S(0)) */
    const sbp_layout by_columns = {1, {1}}; /* (S(1)) */
    sbp_shard rows;
    sbp_shard columns;
    sbp_route *route = NULL;
    sbp_comm *comm = NULL;
    sbp_reshard *reshard = NULL;
    sbp_error err;

    if (sbp_shard_find(&rows, &shape, &all.mesh, &by_rows, rank, &err) ||
        sbp_shard_find(&columns, &shape, &all.mesh, &by_columns, rank, &err) ||
        sbp_route_create(&route, NULL, &shape, SBP_FP32, &all, &by_rows, NULL, &by_columns, &err) ||
        sbp_comm_create(&comm, MPI_COMM_WORLD, NULL, &err) ||
        sbp_reshard_create(&reshard, comm, route, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }

    float before[ROWS * COLUMNS];
    float after[ROWS * COLUMNS];
    for (int64_t i = 0; i < sbp_shape_elements(&rows.shape); i++)
        before[i] = (float)(rows.start[0] * COLUMNS + i); /* its place in the whole matrix */
    /* Other work could go between these two. */
    if (sbp_reshard_begin(reshard, after, before, &err) || sbp_reshard_end(reshard, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    print_shard(rank, &columns, after);

    sbp_reshard_free(reshard);
    sbp_comm_free(comm);
    sbp_route_free(route);
    return MPI_Finalize();
}
