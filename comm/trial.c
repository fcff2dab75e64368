/* Runs a route on made-up data, checks every element, and times it.
 *
 * Values are small integers, so that their sums are exact in every type. A partial value is split
 * between two of its terms, with mixed signs. */
#include <stdlib.h>

#include "comm/comm.h"
#include "libsbp/base/random.h"
#include "libsbp/number.h"

enum { MOST_RUNS = 101, LEAST_RUNS = 3, CHUNK = 1 << 16 };

/* One end of the route, as this rank holds it. */
typedef struct {
    sbp_shard shard;
    int64_t count;
    int term, terms; /* along the partial axes */
    int color;       /* tells the ranks that hold the other terms */
    bool is_max;
    void *host, *device;
} route_end;

typedef struct {
    sbp_comm *comm;
    const sbp_route *route;
    route_end from, to;
    double *sums; /* a chunk */
} route_trial;

static double value_at(const route_trial *t, int64_t index)
{
    int64_t range = sbp_dtype_bytes(t->route->dtype) >= 4 ? 1 << 22 : 101;
    return (double)(sbp_random(1, (uint64_t)index) % (uint64_t)range);
}

static double term_at(const route_trial *t, const route_end *e, int64_t index)
{
    uint64_t draw = sbp_random(2, (uint64_t)index);
    bool first = (int)(draw % (uint64_t)e->terms) == e->term;
    bool second = (int)((draw >> 24) % (uint64_t)e->terms) == e->term;
    double moved = (double)((draw >> 48) % 61) - 30;
    if (e->is_max)
        return floor(value_at(t, index) / (first ? 1 : 2));
    return (first ? value_at(t, index) - moved : 0) + (second ? moved : 0);
}

static int64_t index_of(const route_trial *t, const route_end *e, int64_t local)
{
    int64_t length = sbp_shard_row_length(&e->shard);
    return sbp_shard_row_offset(&e->shard, &(sbp_shard){.shape = t->route->shape}, local / length) +
           local % length;
}

static sbp_status make_end(route_end *e, const route_trial *t, sbp_arena *arena, int side,
                           sbp_error *err)
{
    const sbp_placement *placement = &t->route->placement[side];
    const sbp_layout *layout = side ? &t->route->to : &t->route->from;
    unsigned partial =
        sbp_layout_axes(layout, SBP_PARTIAL) | sbp_layout_axes(layout, SBP_PARTIAL_MAX);
    int index = sbp_placement_index(placement, t->comm->rank);
    *e = (route_end){.terms = sbp_group_size(&placement->mesh, partial),
                     .color = MPI_UNDEFINED,
                     .is_max = sbp_layout_axes(layout, SBP_PARTIAL_MAX)};
    if (index >= 0) {
        e->shard = sbp_shard_of(&t->route->shape, &placement->mesh, layout, index);
        e->count = sbp_shape_elements(&e->shard.shape);
        e->term = sbp_group_index(&placement->mesh, partial, index);
        e->color = sbp_group_member(&placement->mesh, partial, index, 0);
    }
    int64_t bytes = e->count * sbp_dtype_bytes(t->route->dtype);
    e->host = sbp_alloc(arena, 1, (size_t)bytes);
    SBP_TRY(sbp_comm_alloc(&e->device, t->comm, arena, bytes, err));
    /* The target starts with what no element should be. */
    for (int64_t i = 0; i < e->count; i++)
        sbp_element_set(e->host, i, t->route->dtype, side ? -77 : term_at(t, e, index_of(t, e, i)));
    t->comm->device->upload(t->comm->device, e->device, e->host, (size_t)bytes);
    return SBP_OK;
}

static sbp_status set_up(route_trial *t, sbp_arena *arena, sbp_error *err)
{
    t->sums = SBP_NEW(arena, double, CHUNK);
    SBP_TRY(make_end(&t->from, t, arena, 0, err));
    return make_end(&t->to, t, arena, 1, err);
}

/* Partial results are resolved on the host, by MPI alone. */
static sbp_status count_wrong(int64_t *wrong, const route_trial *t, MPI_Comm terms, sbp_error *err)
{
    const route_end *e = &t->to;
    sbp_dtype dtype = t->route->dtype;
    t->comm->device->download(t->comm->device, e->host, e->device,
                              (size_t)(e->count * sbp_dtype_bytes(dtype)));
    for (int64_t first = 0; first < e->count; first += CHUNK) {
        int count = (int)sbp_min(CHUNK, e->count - first);
        for (int i = 0; i < count; i++)
            t->sums[i] = sbp_element_get(e->host, first + i, dtype);
        if (e->terms > 1)
            SBP_TRY(sbp_mpi_reduce(t->sums, count, MPI_DOUBLE, e->is_max ? MPI_MAX : MPI_SUM, terms,
                                   "checking", err));
        for (int i = 0; i < count; i++)
            *wrong += (dtype == SBP_BYTES ? fmod(t->sums[i], 256) : t->sums[i]) !=
                      value_at(t, index_of(t, e, first + i));
    }
    return SBP_OK;
}

static sbp_status verify(int64_t *wrong, const route_trial *t, sbp_error *err)
{
    MPI_Comm terms = MPI_COMM_NULL;
    if (t->to.terms > 1)
        SBP_TRY(
            sbp_mpi_check(MPI_Comm_split(t->comm->world, t->to.color, 0, &terms), "checking", err));
    sbp_status status = count_wrong(wrong, t, terms, err);
    if (terms != MPI_COMM_NULL)
        MPI_Comm_free(&terms);
    SBP_TRY(status);
    return sbp_mpi_reduce(wrong, 1, MPI_INT64_T, MPI_SUM, t->comm->world, "checking", err);
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* A run takes as long as its slowest rank. The median passes over the first, which is cold. */
static sbp_status run(sbp_trial *out, const route_trial *t, sbp_reshard *reshard, double seconds,
                      sbp_error *err)
{
    double taken[MOST_RUNS];
    int runs = 0;
    double total = 0;
    while (runs < MOST_RUNS && (runs < (seconds > 0 ? LEAST_RUNS : 1) || total < seconds)) {
        MPI_Barrier(t->comm->world);
        double start = MPI_Wtime();
        SBP_TRY(sbp_reshard_begin(reshard, t->to.device, t->from.device, err));
        SBP_TRY(sbp_reshard_end(reshard, err));
        taken[runs] = MPI_Wtime() - start;
        SBP_TRY(
            sbp_mpi_reduce(&taken[runs], 1, MPI_DOUBLE, MPI_MAX, t->comm->world, "timing", err));
        total += taken[runs++];
    }
    qsort(taken, (size_t)runs, sizeof *taken, ascending);
    *out = (sbp_trial){.seconds = taken[runs / 2]};
    return verify(&out->wrong_elements, t, err);
}

sbp_status sbp_route_try(sbp_trial *out, sbp_comm *comm, const sbp_route *route, double seconds,
                         sbp_error *err)
{
    sbp_reshard *reshard = NULL;
    SBP_TRY(sbp_reshard_create(&reshard, comm, route, err));
    route_trial t = {.comm = comm, .route = route};
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, set_up(&t, arena, err));
    status = sbp_comm_agree(comm, status, err);
    if (status == SBP_OK)
        status = run(out, &t, reshard, seconds, err);
    sbp_reshard_free(reshard);
    sbp_arena_free(arena);
    return status;
}
