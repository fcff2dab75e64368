/* Every step is the same in outline: a rank owes each peer the overlap of its old shard with the
 * peer's new one, and is owed the reverse. Only the collective that carries the pieces differs. */
#include "comm/sides.h"

static const sbp_shard nothing = {.shape.dims = 1};

static sbp_shard overlap(const sbp_shard *a, const sbp_shard *b)
{
    return sbp_shape_elements(&a->shape) && sbp_shape_elements(&b->shape) ? sbp_shard_overlap(a, b)
                                                                          : nothing;
}

static bool is_contiguous(const sbp_shard *piece, const sbp_shard *shard)
{
    int64_t rows = sbp_shard_rows(piece);
    return rows == 0 ||
           sbp_shard_row_offset(piece, shard, rows - 1) - sbp_shard_row_offset(piece, shard, 0) ==
               (rows - 1) * sbp_shard_row_length(piece);
}

/* Gives each piece its place: where it lies in the shard if all are contiguous, else in scratch
 * memory. Pieces of one shard are equal or apart, so where one starts tells which it is. */
static sbp_pieces lay_out(sbp_side *f, int size, bool in_place, sbp_arena *arena)
{
    sbp_pieces pieces = {SBP_NEW(arena, int64_t, size), SBP_NEW(arena, int64_t, size)};
    sbp_map seen = {.arena = sbp_arena_child(arena)};
    int64_t used = 0;
    f->first_like = SBP_NEW(arena, int, size);
    for (int i = 0; i < size; i++)
        f->staged |= !is_contiguous(&f->piece[i], &f->shard);
    for (int i = 0; i < size; i++) {
        pieces.count[i] = sbp_shape_elements(&f->piece[i].shape);
        pieces.offset[i] = used;
        f->first_like[i] = i;
        if (pieces.count[i] == 0)
            continue;
        int64_t start = sbp_shard_row_offset(&f->piece[i], &f->shard, 0);
        void **earlier = sbp_map_slot(&seen, &start, sizeof start);
        if (*earlier) {
            f->first_like[i] = *(int *)*earlier;
            pieces.offset[i] = pieces.offset[f->first_like[i]];
            continue;
        }
        if (in_place && !f->staged)
            pieces.offset[i] = start;
        used += pieces.count[i];
        *earlier = &f->first_like[i];
    }
    f->staged_elements = f->staged ? used : 0;
    sbp_arena_free(seen.arena);
    return pieces;
}

static void find_group_pieces(sbp_transfer *t, const sbp_route *route, int index)
{
    const sbp_step *step = &t->step;
    for (int i = 0; i < t->exchange.group->size; i++) {
        int peer = sbp_group_member(&route->placement[step->side].mesh, step->axes, index, i);
        sbp_shard wanted = sbp_route_shard(route, step->side, &step->to, peer);
        sbp_shard held = sbp_route_shard(route, step->side, &step->from, peer);
        t->out.piece[i] = overlap(&t->out.shard, &wanted);
        t->in.piece[i] = overlap(&held, &t->in.shard);
    }
}

/* A rank draws on one set of the source's replicas: its own if it has one, else they take turns. */
static void find_crossing_pieces(sbp_transfer *t, const sbp_route *route, sbp_arena *arena)
{
    const sbp_step *step = &t->step;
    const sbp_mesh *mesh = &route->placement[0].mesh;
    unsigned replicated = sbp_layout_axes(&step->from, SBP_BROADCAST);
    sbp_arena *scratch = sbp_arena_child(arena);
    int ranks = t->comm->ranks;
    int self = t->comm->rank;
    const int *source = sbp_placement_indices(scratch, &route->placement[0], ranks);
    const int *target = sbp_placement_indices(scratch, &route->placement[1], ranks);
    int *replica = SBP_NEW(scratch, int, ranks);
    for (int r = 0; r < ranks; r++)
        replica[r] = source[r] >= 0 ? sbp_group_index(mesh, replicated, source[r])
                                    : target[r] % sbp_group_size(mesh, replicated);
    for (int peer = 0; peer < ranks; peer++) {
        bool paired = replica[peer] == replica[self];
        sbp_shard wanted = sbp_route_shard(route, 1, &step->to, paired ? target[peer] : -1);
        sbp_shard held = sbp_route_shard(route, 0, &step->from, paired ? source[peer] : -1);
        t->out.piece[peer] = overlap(&t->out.shard, &wanted);
        t->in.piece[peer] = overlap(&held, &t->in.shard);
    }
    sbp_arena_free(scratch);
}

static sbp_status prepare_exchange(sbp_transfer *t, sbp_arena *arena, const sbp_route *route,
                                   int index, bool is_background, sbp_error *err)
{
    const sbp_step *s = &t->step;
    sbp_exchange *x = &t->exchange;
    bool crosses = s->collective == SBP_SEND_RECEIVE;
    *x = (sbp_exchange){.collective = s->collective,
                        .dtype = route->dtype,
                        .takes_max = sbp_layout_axes(&s->from, SBP_PARTIAL_MAX)};
    const sbp_placement everyone = {.mesh = {1, {t->comm->ranks}}};
    SBP_TRY(sbp_comm_group(&x->group, t->comm, crosses ? &everyone : &route->placement[s->side],
                           crosses ? 1 : s->axes, is_background, err));
    if (t->idle)
        return SBP_OK;
    t->out.piece = SBP_NEW(arena, sbp_shard, x->group->size);
    t->in.piece = SBP_NEW(arena, sbp_shard, x->group->size);
    if (crosses)
        find_crossing_pieces(t, route, arena);
    else
        find_group_pieces(t, route, index);
    bool pairwise = s->collective >= SBP_ALL_TO_ALL;
    if (pairwise) {
        t->own = t->in.piece[x->group->index];
        t->in.piece[x->group->index] = t->out.piece[x->group->index] = nothing;
    }
    /* The collectives want their pieces in the order of the peers, as the step has foreseen. */
    t->out.staged = s->packs && !pairwise;
    t->in.staged = s->unpacks && !pairwise;
    x->send = lay_out(&t->out, x->group->size, pairwise, arena);
    x->receive = lay_out(&t->in, x->group->size, pairwise, arena);
    return t->comm->transport->prepare(x, arena, err);
}

sbp_status sbp_transfer_prepare(sbp_transfer **out, sbp_arena *arena, sbp_comm *comm,
                                const sbp_route *route, int step, bool is_background,
                                sbp_error *err)
{
    sbp_transfer *t = *out = SBP_NEW(arena, sbp_transfer, 1);
    const sbp_step *s = &route->steps.at[step];
    bool crosses = s->collective == SBP_SEND_RECEIVE;
    int to_side = crosses ? 1 : s->side;
    int index = sbp_placement_index(&route->placement[s->side], comm->rank);
    *t = (sbp_transfer){.comm = comm,
                        .step = *s,
                        .dtype = route->dtype,
                        .element_bytes = sbp_dtype_bytes(route->dtype),
                        .expert_dim = -1,
                        .own = nothing,
                        .idle = index < 0 && !crosses};
    t->out.shard = sbp_route_shard(route, s->side, &s->from, index);
    t->in.shard = sbp_route_shard(route, to_side, &s->to,
                                  sbp_placement_index(&route->placement[to_side], comm->rank));
    if (!sbp_step_is_local(s))
        return prepare_exchange(t, arena, route, index, is_background, err);
    /* When replicas become the terms of a sum, all but the first hold zeros. */
    unsigned spent =
        sbp_layout_axes(&s->from, SBP_BROADCAST) & sbp_layout_axes(&s->to, SBP_PARTIAL);
    if (!t->idle && sbp_group_index(&route->placement[s->side].mesh, spent, index) == 0)
        t->own = overlap(&t->out.shard, &t->in.shard);
    return SBP_OK;
}

void sbp_transfer_pack(sbp_transfer *t, sbp_arena *arena, int dim)
{
    t->expert_dim = dim;
    for (sbp_side *side = &t->out; side; side = side == &t->out ? &t->in : NULL) {
        int peers = side->piece ? t->exchange.group->size : 0;
        side->piece_rows = SBP_NEW(arena, sbp_row_set, peers);
        side->staged = t->step.collective < SBP_ALL_TO_ALL &&
                       (side == &t->out ? t->step.packs : t->step.unpacks);
        for (int i = 0; i < peers; i++)
            side->staged |= !sbp_packed_is_contiguous(t, &side->piece[i], &side->shard);
    }
}

int64_t sbp_transfer_result_bytes(const sbp_transfer *t)
{
    return t->element_bytes * (t->expert_dim < 0 ? sbp_shape_elements(&t->in.shard.shape)
                                                 : t->in.rows * sbp_packed_width(t, &t->in.shard));
}

int64_t sbp_transfer_scratch_bytes(const sbp_transfer *t)
{
    return (t->out.staged_elements + t->in.staged_elements) * t->element_bytes;
}

sbp_status sbp_transfer_connect(sbp_transfer *transfer, sbp_error *err)
{
    sbp_group *group = transfer->exchange.group;
    sbp_transport *transport = transfer->comm->transport;
    if (!group || group->connected)
        return SBP_OK;
    SBP_TRY(transport->connect(transport, group, transfer->comm->world, err));
    group->connected = true;
    return SBP_OK;
}

static void copy(const sbp_transfer *t, sbp_copy_end to, sbp_copy_end from, const sbp_shard *region)
{
    const sbp_device *device = t->comm->device;
    if (!sbp_shape_elements(&region->shape))
        return;
    if (t->expert_dim >= 0)
        sbp_packed_copy(t, to, from, region);
    else
        device->copy(device, (void *)to.data, from.data,
                     &(sbp_region_copy){.region = region,
                                        .to = to.shard ? to.shard : region,
                                        .from = from.shard ? from.shard : region,
                                        .element_bytes = t->element_bytes});
}

static sbp_copy_end piece_of(const sbp_side *side, const void *data, int peer)
{
    return (sbp_copy_end){data, &side->shard,
                          side->piece_rows ? side->piece_rows[peer] : (sbp_row_set){0}};
}

static sbp_status begin_exchange(sbp_transfer *t, void *to, const void *from, char *scratch,
                                 sbp_error *err)
{
    sbp_exchange *x = &t->exchange;
    const sbp_side *out = &t->out;
    for (int i = 0; out->staged && i < x->group->size; i++)
        if (out->first_like[i] == i)
            copy(t, (sbp_copy_end){.data = scratch + x->send.offset[i] * t->element_bytes},
                 piece_of(out, from, i), &out->piece[i]);
    t->target = t->staged = to;
    if (t->in.staged)
        t->staged = scratch + out->staged_elements * t->element_bytes;
    return t->comm->transport->begin(t->comm->transport, x, t->staged, out->staged ? scratch : from,
                                     err);
}

sbp_status sbp_transfer_begin(sbp_transfer *t, void *to, const void *from, void *scratch,
                              sbp_error *err)
{
    const sbp_device *device = t->comm->device;
    int64_t elements = sbp_shape_elements(&t->in.shard.shape);
    if (t->idle)
        return SBP_OK;
    if (!sbp_step_is_local(&t->step))
        SBP_TRY(begin_exchange(t, to, from, scratch, err));
    else if (sbp_shape_elements(&t->own.shape) < elements)
        device->zero(device, to, (size_t)sbp_transfer_result_bytes(t));
    copy(t, (sbp_copy_end){to, &t->in.shard, t->in.own_rows},
         (sbp_copy_end){from, &t->out.shard, t->out.own_rows}, &t->own);
    return SBP_OK;
}

sbp_status sbp_transfer_end(sbp_transfer *t, sbp_error *err)
{
    if (t->idle || sbp_step_is_local(&t->step))
        return SBP_OK;
    sbp_exchange *x = &t->exchange;
    const sbp_side *in = &t->in;
    SBP_TRY(t->comm->transport->end(t->comm->transport, x, err));
    for (int i = 0; in->staged && i < x->group->size; i++)
        copy(t, piece_of(in, t->target, i),
             (sbp_copy_end){.data = t->staged + x->receive.offset[i] * t->element_bytes},
             &in->piece[i]);
    return SBP_OK;
}

bool sbp_transfer_blocks(const sbp_transfer *transfer)
{
    return !sbp_step_is_local(&transfer->step) && !transfer->comm->transport->wait;
}
