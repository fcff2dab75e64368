/* Times reshards of a square fp32 matrix on 2 ranks beside the raw MPI calls that give the same
 * result. Given the kind of reshard and the side, it prints one line of JSON, with the median
 * seconds of each contender. They take turns, and a run takes as long as its slower rank.
 * bench/reshard.py drives it.
 */
#include <stdlib.h>
#include <string.h>

#include "sbp/run.h"

typedef struct {
    int side, rank, count; /* of elements in half of the matrix */
    float *from, *to, *packed;
    sbp_reshard *reshard;
} job;

typedef struct {
    const char *name;
    void (*run)(const job *j);
} contender;

static void ours(const job *j)
{
    if (sbp_reshard_begin(j->reshard, j->to, j->from, NULL) || sbp_reshard_end(j->reshard, NULL))
        MPI_Abort(MPI_COMM_WORLD, 1);
}

static void all_gather(const job *j)
{
    MPI_Allgather(j->from, j->count, MPI_FLOAT, j->to, j->count, MPI_FLOAT, MPI_COMM_WORLD);
}

static void all_gather_v(const job *j)
{
    MPI_Allgatherv(j->from, j->count, MPI_FLOAT, j->to, (int[]){j->count, j->count},
                   (int[]){0, j->count}, MPI_FLOAT, MPI_COMM_WORLD);
}

static void all_reduce(const job *j)
{
    MPI_Allreduce(j->from, j->to, 2 * j->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void reduce_scatter(const job *j)
{
    MPI_Reduce_scatter(j->from, j->to, (int[]){j->count, j->count}, MPI_FLOAT, MPI_SUM,
                       MPI_COMM_WORLD);
}

static void reduce_scatter_block(const job *j)
{
    MPI_Reduce_scatter_block(j->from, j->to, j->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

/* From rows to columns: the pieces are scattered in the source, and arrive in place. */
static void pack_and_all_to_all(const job *j)
{
    size_t half = (size_t)j->side / 2;
    for (size_t peer = 0; peer < 2; peer++)
        for (size_t row = 0; row < half; row++)
            memcpy(j->packed + (peer * half + row) * half, j->from + (2 * row + peer) * half,
                   half * sizeof(float));
    MPI_Alltoall(j->packed, j->count / 2, MPI_FLOAT, j->to, j->count / 2, MPI_FLOAT,
                 MPI_COMM_WORLD);
}

enum { MOST_CONTENDERS = 3, RUNS_WHEN_LARGE = 41, RUNS_WHEN_SMALL = 4001 };

static const struct {
    const char *name;
    int from, to;
    contender contenders[MOST_CONTENDERS];
} kinds[] = {
    {.name = "S->B",
     .from = 0,
     .to = SBP_BROADCAST,
     .contenders = {{"sbp", ours},
                    {"MPI_Allgather", all_gather},
                    {"MPI_Allgatherv", all_gather_v}}},
    {.name = "P->B",
     .from = SBP_PARTIAL,
     .to = SBP_BROADCAST,
     .contenders = {{"sbp", ours}, {"MPI_Allreduce", all_reduce}}},
    {.name = "P->S",
     .from = SBP_PARTIAL,
     .to = 0,
     .contenders = {{"sbp", ours},
                    {"MPI_Reduce_scatter", reduce_scatter},
                    {"MPI_Reduce_scatter_block", reduce_scatter_block}}},
    {.name = "S->S",
     .from = 0,
     .to = 1,
     .contenders = {{"sbp", ours}, {"pack + MPI_Alltoall", pack_and_all_to_all}}},
};

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void race(const job *j, const contender *contenders)
{
    static double seconds[MOST_CONTENDERS][RUNS_WHEN_SMALL];
    int runs = j->side > 256 ? RUNS_WHEN_LARGE : RUNS_WHEN_SMALL;
    int count = contenders[2].run ? 3 : 2;
    for (int run = 0; run < runs; run++)
        for (int turn = 0; turn < count; turn++) {
            int c = (run + turn) % count;
            contenders[c].run(j); /* so that each meets the caches and the heap as it leaves them */
            MPI_Barrier(MPI_COMM_WORLD);
            double start = MPI_Wtime();
            contenders[c].run(j);
            seconds[c][run] = MPI_Wtime() - start;
        }
    for (int c = 0; c < count; c++) {
        MPI_Allreduce(MPI_IN_PLACE, seconds[c], runs, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        qsort(seconds[c], (size_t)runs, sizeof(double), ascending);
        if (j->rank == 0)
            printf("%s\"%s\": %.9f%s", c ? ", " : "{", contenders[c].name, seconds[c][runs / 2],
                   c + 1 == count ? "}\n" : "");
    }
}

int main(int argc, char **argv)
{
    job j = {0};
    int ranks = 0;
    size_t k = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &j.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    while (argc == 3 && k < sizeof kinds / sizeof *kinds && strcmp(kinds[k].name, argv[1]) != 0)
        k++;
    j.side = argc == 3 ? (int)strtol(argv[2], NULL, 10) : 0;
    j.count = j.side * j.side / 2;
    sbp_comm *comm = NULL;
    sbp_route *route = NULL;
    sbp_error err = {.message =
                         "usage: mpirun -n 2 reshard_vs_mpi 'S->B'|'P->B'|'P->S'|'S->S' EVEN_SIDE"};
    if (ranks != 2 || j.side < 2 || j.side % 2 || k == sizeof kinds / sizeof *kinds ||
        sbp_comm_create(&comm, MPI_COMM_WORLD, NULL, &err) ||
        sbp_route_create(&route, NULL, &(sbp_shape){2, {j.side, j.side}}, SBP_FP32,
                         &(sbp_placement){.mesh = {1, {2}}}, &(sbp_layout){1, {kinds[k].from}},
                         NULL, &(sbp_layout){1, {kinds[k].to}}, &err) ||
        sbp_reshard_create(&j.reshard, comm, route, &err)) {
        fprintf(stderr, "%s\n", err.message);
        return MPI_Abort(MPI_COMM_WORLD, 2);
    }
    size_t elements = 2 * (size_t)j.count;
    j.from = malloc(3 * elements * sizeof(float));
    if (!j.from)
        return MPI_Abort(MPI_COMM_WORLD, 1);
    j.to = j.from + elements;
    j.packed = j.to + elements;
    for (size_t i = 0; i < 3 * elements; i++)
        j.from[i] = (float)(i % 100);
    race(&j, kinds[k].contenders);
    free(j.from);
    sbp_reshard_free(j.reshard);
    sbp_route_free(route);
    sbp_comm_free(comm);
    return MPI_Finalize();
}
