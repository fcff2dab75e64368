/* Reads those members of a plan file that hold for any graph of its parameters. */
#include "report/plan_file/plan_file.h"

sbp_status sbp_plan_read_layout(sbp_layout *out, const sbp_value *value, const sbp_shape *shape,
                                const sbp_mesh *mesh, sbp_arena *scratch, sbp_error *err)
{
    sbp_layout layout;
    if (!value->kind)
        return SBP_BAD_INPUT(err, "a layout is missing; add it, or plan again");
    SBP_TRY(sbp_layout_parse(&layout, sbp_value_flat(scratch, value), err));
    return sbp_layout_adopt(out, &layout, shape, mesh, err);
}

sbp_status sbp_plan_read_boundaries(sbp_pipeline *pipeline, sbp_arena *arena, const sbp_value *list,
                                    int layers, sbp_error *err)
{
    int chunks = sbp_pipeline_chunks(pipeline);
    int *first = SBP_NEW(arena, int, chunks);
    bool is_valid = list->members.count == chunks - 1;
    for (int c = 1; c < chunks && is_valid; c++) {
        int64_t layer = 0;
        is_valid = sbp_integer_parse(&layer, list->members.at[c - 1].value->text) &&
                   layer > first[c - 1] && layer <= layers;
        first[c] = is_valid ? (int)layer : 0;
    }
    pipeline->first_block = first;
    if (is_valid)
        return SBP_OK;
    return SBP_BAD_INPUT(
        err, "boundaries: it must list %d rising numbers of layers, from 1 to %d; plan again",
        chunks - 1, layers);
}

sbp_status sbp_plan_read_modes(sbp_recompute **out, sbp_arena *arena, const sbp_value *list,
                               sbp_error *err)
{
    *out = SBP_NEW(arena, sbp_recompute, list->members.count);
    for (int layer = 0; layer < list->members.count; layer++) {
        sbp_assignment mode = {.key = SBP_KEY(recompute), .value = list->members.at[layer].value};
        SBP_TRY(sbp_assignment_parse(&mode, arena, NULL, err));
        (*out)[layer] = (sbp_recompute)mode.integer;
    }
    return SBP_OK;
}
