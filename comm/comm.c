#include "comm/comm.h"

#include <limits.h>

static sbp_status agree(MPI_Comm world, sbp_status status, sbp_error *err)
{
    if (status == SBP_ERR_COMM)
        return status;
    int rank = 0;
    MPI_Comm_rank(world, &rank);
    int first = status == SBP_OK ? INT_MAX : rank;
    SBP_TRY(sbp_mpi_check(MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, world),
                          "agreeing on a result", err));
    if (first == INT_MAX)
        return status;
    sbp_error shared = {.message = "a rank failed and kept no message"};
    if (rank == first && err)
        sbp_error_set(&shared, status, "%s", err->message);
    shared.status = status;
    SBP_TRY(sbp_mpi_check(MPI_Bcast(&shared, sizeof shared, MPI_BYTE, first, world),
                          "sharing an error", err));
    if (first > 0) /* rank 0 did not meet it, so it matters who did */
        return SBP_FAIL(err, shared.status, "rank %d: %s", first, shared.message);
    return SBP_FAIL(err, shared.status, "%s", shared.message);
}

sbp_status sbp_comm_agree(sbp_comm *comm, sbp_status status, sbp_error *err)
{
    return agree(comm->world, status, err);
}

static sbp_status new_comm(sbp_comm **out, sbp_arena *arena)
{
    *out = SBP_NEW(arena, sbp_comm, 1);
    **out = (sbp_comm){arena, MPI_COMM_NULL, .device = &sbp_cpu, .transport = &sbp_mpi_transport,
                       .groups.arena = arena};
    return SBP_OK;
}

static sbp_status join(sbp_comm *comm, MPI_Comm ranks, sbp_error *err)
{
    MPI_Comm machine = MPI_COMM_NULL;
    SBP_TRY(sbp_mpi_check(MPI_Comm_dup(ranks, &comm->world), "copying the communicator", err));
    MPI_Comm_set_errhandler(comm->world, MPI_ERRORS_RETURN);
    MPI_Comm_rank(comm->world, &comm->rank);
    MPI_Comm_size(comm->world, &comm->ranks);
    SBP_TRY(sbp_mpi_check(
        MPI_Comm_split_type(comm->world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
        "finding this machine's ranks", err));
    MPI_Comm_size(machine, &comm->neighbours);
    MPI_Comm_free(&machine);
    return SBP_OK;
}

sbp_status sbp_comm_create(sbp_comm **out, MPI_Comm ranks, sbp_error *err)
{
    int started = 0;
    *out = NULL;
    MPI_Initialized(&started);
    if (!started || ranks == MPI_COMM_NULL)
        return SBP_BAD_INPUT(err,
                             "call MPI_Init first, and pass a communicator that holds this rank");
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err, new_comm(out, arena));
    status = agree(ranks, status, err);
    if (status == SBP_OK && *out)
        status = join(*out, ranks, err);
    if (status != SBP_OK) {
        sbp_arena_free(arena);
        *out = NULL;
    }
    return status;
}

void sbp_comm_free(sbp_comm *comm)
{
    if (!comm)
        return;
    MPI_Comm world = comm->world;
    sbp_arena_free(comm->arena);
    MPI_Comm_free(&world);
}

static sbp_status find_group(sbp_group **out, sbp_comm *comm, const sbp_mesh *mesh, unsigned axes)
{
    int key[SBP_MAX_AXES] = {0};
    for (int a = 0; a < mesh->axes; a++)
        key[a] = sbp_has(axes, a) ? mesh->size[a] : -mesh->size[a];
    void **known = sbp_map_slot(&comm->groups, key, sizeof key);
    if (!*known) {
        sbp_group *group = SBP_NEW(comm->arena, sbp_group, 1);
        group->size = sbp_group_size(mesh, axes);
        group->index = sbp_group_index(mesh, axes, comm->rank);
        group->first_rank = sbp_group_member(mesh, axes, comm->rank, 0);
        sbp_arena_defer(comm->arena, comm->transport->disconnect, group);
        *known = group;
    }
    *out = *known;
    return SBP_OK;
}

sbp_status sbp_comm_group(sbp_group **out, sbp_comm *comm, const sbp_mesh *mesh, unsigned axes,
                          sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, comm->arena, err, find_group(out, comm, mesh, axes));
    return status;
}

sbp_status sbp_comm_broadcast(sbp_comm *comm, void *host, size_t size_bytes, sbp_error *err)
{
    for (size_t done = 0; done < size_bytes; done += INT_MAX) {
        int count = (int)sbp_min((int64_t)(size_bytes - done), INT_MAX);
        SBP_TRY(sbp_mpi_check(MPI_Bcast((char *)host + done, count, MPI_BYTE, 0, comm->world),
                              "a broadcast", err));
    }
    return SBP_OK;
}

sbp_status sbp_comm_alloc(void **out, const sbp_comm *comm, sbp_arena *arena, int64_t size_bytes,
                          sbp_error *err)
{
    SBP_TRY(comm->device->alloc(out, comm->device, (size_t)size_bytes, err));
    sbp_arena_defer(arena, comm->device->release, *out);
    return SBP_OK;
}
