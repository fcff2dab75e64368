/* A step of a sparse tensor. Its pieces are those of the dense one, and only their chosen rows
 * travel. Both ends know the choices, so neither sends a count. */
#include "comm/sides.h"

static bool has_all_tokens(const sbp_transfer *t, const sbp_shard *piece, const sbp_shard *shard)
{
    for (int d = 0; d < t->expert_dim; d++)
        if (piece->shape.extent[d] != shard->shape.extent[d])
            return false;
    return true;
}

bool sbp_packed_is_contiguous(const sbp_transfer *t, const sbp_shard *piece, const sbp_shard *shard)
{
    return !sbp_shape_elements(&piece->shape) ||
           (has_all_tokens(t, piece, shard) &&
            sbp_packed_width(t, piece) == sbp_packed_width(t, shard));
}

/* A row is in one piece for each range of columns, and perhaps in the rank's own too. */
static int64_t side_entries(const sbp_transfer *t, const sbp_side *side, int64_t most_rows)
{
    int64_t ranges = 1;
    for (int i = 0; side->piece && i < t->exchange.group->size; i++)
        if (sbp_shape_elements(&side->piece[i].shape))
            ranges = sbp_max(ranges, sbp_packed_width(t, &side->shard) /
                                         sbp_packed_width(t, &side->piece[i]));
    return (ranges + 1) * most_rows;
}

int64_t sbp_transfer_list_entries(const sbp_transfer *t, int64_t held_rows, int64_t wanted_rows)
{
    return side_entries(t, &t->out, held_rows) + side_entries(t, &t->in, wanted_rows);
}

static sbp_row_set rows_in(const sbp_transfer *t, const sbp_shard *piece,
                           const sbp_packing *packing, int32_t **lists)
{
    int d = t->expert_dim;
    if (!sbp_shape_elements(&piece->shape))
        return (sbp_row_set){0};
    if (has_all_tokens(t, piece, &packing->box)) {
        const int64_t *first = packing->first_row + (piece->start[d] - packing->box.start[d]);
        return (sbp_row_set){.first = *first, .count = first[piece->shape.extent[d]] - *first};
    }
    const sbp_shard box = sbp_packing_box(piece, d);
    const sbp_row_set rows = {.list = *lists, .count = sbp_packing_select(*lists, packing, &box)};
    *lists += rows.count;
    return rows;
}

static void aim_side(sbp_transfer *t, sbp_side *side, const sbp_pieces *pieces,
                     const sbp_packing *packing, int32_t **lists)
{
    int64_t used = 0;
    side->rows = packing->rows;
    side->own_rows = rows_in(t, &t->own, packing, lists);
    for (int i = 0; side->piece && i < t->exchange.group->size; i++) {
        int like = side->first_like[i];
        if (like < i) {
            pieces->count[i] = pieces->count[like];
            pieces->offset[i] = pieces->offset[like];
            continue;
        }
        const sbp_row_set rows = side->piece_rows[i] = rows_in(t, &side->piece[i], packing, lists);
        int64_t width = sbp_packed_width(t, &side->piece[i]);
        pieces->count[i] = rows.count * width;
        pieces->offset[i] = side->staged || !rows.count ? used : rows.first * width;
        used += pieces->count[i];
    }
    side->staged_elements = side->staged ? used : 0;
}

void sbp_transfer_aim(sbp_transfer *t, const sbp_packing *held, const sbp_packing *wanted,
                      int32_t *staged_lists)
{
    aim_side(t, &t->out, &t->exchange.send, held, &staged_lists);
    aim_side(t, &t->in, &t->exchange.receive, wanted, &staged_lists);
}

static char *start_of(int64_t *stride, const sbp_transfer *t, sbp_copy_end end,
                      const sbp_shard *region)
{
    int last = region->shape.dims - 1;
    *stride = sbp_packed_width(t, end.shard ? end.shard : region);
    int64_t column =
        end.shard && last > t->expert_dim ? region->start[last] - end.shard->start[last] : 0;
    return (char *)end.data + (end.rows.first * *stride + column) * t->element_bytes;
}

void sbp_packed_copy(const sbp_transfer *t, sbp_copy_end to, sbp_copy_end from,
                     const sbp_shard *region)
{
    const sbp_device *dev = t->comm->device->of_type[t->dtype];
    sbp_row_move move = {.width = sbp_packed_width(t, region),
                         .rows = to.shard ? to.rows.count : from.rows.count,
                         .terms = 1,
                         .targets = to.rows.list,
                         .sources = from.rows.list};
    if (!move.rows)
        return;
    move.to = start_of(&move.to_stride, t, to, region);
    move.from = start_of(&move.from_stride, t, from, region);
    dev->move_rows(dev, &move);
}
