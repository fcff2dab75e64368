/* A route, its cost, and the slice that each rank holds at both ends. */
#include <inttypes.h>

#include "formats/file.h"
#include "formats/json/write.h"

enum { MOST_RANKS_SHOWN = 32 };

static int64_t peak_bytes(const sbp_route *route)
{
    int64_t elements = sbp_largest_elements(&route->shape, &route->placement[0].mesh, &route->from);
    for (int s = 0; s < route->steps.count; s++)
        elements = sbp_max(elements, route->steps.at[s].to_elements);
    return elements * sbp_dtype_bytes(route->dtype);
}

static int64_t buffer_bytes(const sbp_route *route)
{
    sbp_route_buffers buffers = sbp_route_buffers_of(route);
    return buffers.between_bytes[0] + buffers.between_bytes[1] + buffers.scratch_bytes;
}

/* False if the rank is not part of that end's placement. */
static bool shard_at(sbp_shard *out, const sbp_route *route, int side, int rank)
{
    int index = sbp_placement_index(&route->placement[side], rank);
    if (index >= 0)
        *out = sbp_shard_of(&route->shape, &route->placement[side].mesh,
                            side ? &route->to : &route->from, index);
    return index >= 0;
}

static void write_json(FILE *out, const sbp_route *route, const sbp_trial *trial)
{
    sbp_json json = {.file = out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_json_steps(&json, route);
    sbp_json_seconds(&json, "seconds", route->ns);
    sbp_json_integer(&json, "peak_bytes", peak_bytes(route));
    sbp_json_integer(&json, "buffer_bytes", buffer_bytes(route));
    sbp_json_open(&json, "shards", '{');
    for (int side = 0, ranks = sbp_route_ranks(route); side < 2; side++) {
        sbp_json_open(&json, side ? "to" : "from", '[');
        for (int rank = 0; rank < ranks; rank++) {
            sbp_shard shard;
            if (!shard_at(&shard, route, side, rank)) {
                sbp_json_word(&json, NULL, "null");
                continue;
            }
            sbp_json_open(&json, NULL, '[');
            for (int d = 0; d < shard.shape.dims; d++)
                sbp_json_integers(
                    &json, NULL,
                    (int64_t[]){shard.start[d], shard.start[d] + shard.shape.extent[d]}, 2);
            sbp_json_close(&json, ']');
        }
        sbp_json_close(&json, ']');
    }
    sbp_json_close(&json, '}');
    if (trial) {
        sbp_json_word(&json, "verified", trial->wrong_elements ? "false" : "true");
        sbp_json_seconds(&json, "measured_seconds", (int64_t)(trial->seconds * 1e9));
    }
    sbp_json_close(&json, '}');
}

static sbp_text slice_text(const sbp_route *route, int side, int rank)
{
    sbp_shard shard;
    if (!shard_at(&shard, route, side, rank))
        return (sbp_text){"-"};
    sbp_text text = {"["};
    for (int d = 0; d < shard.shape.dims; d++)
        sbp_text_add(&text, "%s%" PRId64 ":%" PRId64, d ? ", " : "", shard.start[d],
                     shard.start[d] + shard.shape.extent[d]);
    bool is_partial = sbp_layout_is_partial(side ? &route->to : &route->from);
    sbp_text_add(&text, "]%s",
                 !sbp_shape_elements(&shard.shape) ? " empty"
                 : is_partial                      ? " partial"
                                                   : "");
    return text;
}

static void write_slices(FILE *out, const sbp_route *route)
{
    int ranks = sbp_route_ranks(route);
    int shown = (int)sbp_min(ranks, MOST_RANKS_SHOWN);
    int width = (int)sizeof "from";
    for (int rank = 0; rank < shown; rank++)
        width = (int)sbp_max(width, snprintf(NULL, 0, "%s", slice_text(route, 0, rank).text));
    fprintf(out, "\nrank  %-*s  to\n", width, "from");
    for (int rank = 0; rank < shown; rank++)
        fprintf(out, "%4d  %-*s  %s\n", rank, width, slice_text(route, 0, rank).text,
                slice_text(route, 1, rank).text);
    if (shown < ranks)
        fprintf(out, "and %d more ranks; --json lists all\n", ranks - shown);
}

static void write_text(FILE *out, const sbp_route *route, const sbp_trial *trial)
{
    fprintf(out, "%s %s from %s on mesh %s to %s on mesh %s\n\n",
            sbp_shape_text(&route->shape).text, sbp_dtype_name(route->dtype),
            sbp_layout_text(&route->from).text, sbp_mesh_text(&route->placement[0].mesh).text,
            sbp_layout_text(&route->to).text, sbp_mesh_text(&route->placement[1].mesh).text);
    for (int s = 0; s < route->steps.count; s++) {
        const sbp_step *step = &route->steps.at[s];
        fprintf(out, "%4d  %-22s to %-20s %9s a rank  %8s\n", s + 1, sbp_step_text(step).text,
                sbp_layout_text(&step->to).text, sbp_bytes_text(step->bytes).text,
                sbp_duration_text((double)step->ns).text);
    }
    if (route->steps.count == 0)
        fputs("No step is needed.\n", out);
    fprintf(out,
            "\nPredicted  %s on %s\nMemory     the largest shard on the way has %s, and buffers "
            "take %s\n",
            sbp_duration_text((double)route->ns).text, route->device,
            sbp_bytes_text(peak_bytes(route)).text, sbp_bytes_text(buffer_bytes(route)).text);
    if (trial)
        fprintf(out, "Measured   %s; %s element%s wrong\n",
                sbp_duration_text(trial->seconds * 1e9).text,
                trial->wrong_elements ? sbp_count_text(trial->wrong_elements).text : "no",
                trial->wrong_elements > 1 ? "s are" : " is");
    write_slices(out, route);
}

sbp_status sbp_route_write(FILE *out, const sbp_route *route, const sbp_trial *trial,
                           sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    (format == SBP_FORMAT_JSON ? write_json : write_text)(out, route, trial);
    return sbp_file_finish(out, err);
}
