/* OneFlow's other errors about layouts. Each is a failure. */
#include <inttypes.h>
#include <string.h>

#include "diagnose/logs/judges/judges.h"
#include "diagnose/logs/oneflow/oneflow.h"

void sbp_diagnose_bare_check(sbp_case *c)
{
    c->finding->cause = "no signature of this op takes its inputs as they are. Before 0.6 OneFlow "
                        "prints neither the candidates nor the inputs";
    sbp_case_fix(c, "run it on OneFlow 0.6 or later, which prints both, and diagnose that log")
        ->code = "pip install --upgrade oneflow";
    sbp_case_fix(c, "or print each input's sbp, shape and placement, and look for them in")->code =
        sbp_print(c->arena, "sbp signatures %s --shape SHAPE ... --mesh MESH",
                  strstr(c->type, "matmul") ? "matmul" : "OP");
}

void sbp_diagnose_filtered(sbp_case *c)
{
    const char *small = "";
    int devices = sbp_mesh_devices(&c->mesh);
    for (int d = 0; c->shapes && c->mesh.axes && d < c->shapes->dims; d++)
        if (c->shapes->extent[d] < devices)
            small = sbp_join(c->scratch, small, ", ", sbp_print(c->scratch, "%d", d));
    sbp_case_cause(c,
                   "every candidate was dropped: it splits a dimension into more parts than that "
                   "has elements, or it breaks a layout that was asked for%s",
                   *small
                       ? sbp_print(c->scratch, ". Shape %s cannot be split %d ways in dimension %s",
                                   sbp_shape_text(c->shapes).text, devices, small)
                       : "");
    sbp_layout whole = sbp_layout_uniform(&c->mesh, SBP_BROADCAST);
    sbp_case_fix(c, "broadcast the op's inputs, and remove any sbp that is set on its output")
        ->code = c->mesh.axes ? sbp_to_global(c->arena, "x", NULL, &whole) : c->dialect->replicate;
    sbp_case_note(c, "or make each split dimension at least as large as the devices that split it");
    sbp_case_ask(c, "to name the dimension");
}

void sbp_diagnose_two_placements(sbp_case *c)
{
    const sbp_logged_placement *p = c->incident->placement;
    bool is_whole = p[0].code && p[1].code;
    const char *name[2] = {"one input", "another"};
    for (int side = 0; side < 2; side++)
        if (is_whole && p[side].position >= 0)
            name[side] = sbp_print(c->scratch, "argument %d", p[side].position);
    sbp_case_cause(c, "%s. Most often a move between pipeline stages is missing",
                   is_whole ? sbp_print(c->scratch, "%s is on %s, and %s on %s", name[0], p[0].code,
                                        name[1], p[1].code)
                            : "the op's inputs are on different devices");
    if (!is_whole)
        sbp_case_fix(c, "move the activation to the devices that hold the weight")->code =
            sbp_to_global(c->arena, "x", "weight.placement", NULL);
    for (int side = 0; is_whole && side < 2; side++) {
        int axes = p[!side].placement.mesh.axes;
        sbp_layout whole = sbp_layout_everywhere(axes, SBP_BROADCAST);
        sbp_case_fix(c, "if %s is the activation, move it", name[side])->code =
            sbp_to_global(c->arena, side ? "y" : "x", p[!side].code,
                          axes && axes != p[side].placement.mesh.axes ? &whole : NULL);
    }
}

static void does_not_divide(sbp_case *c, int64_t count, bool are_heads, int dim, int64_t ways)
{
    const char *what = are_heads ? "heads" : sbp_print(c->scratch, "blocks of dimension %d", dim);
    sbp_case_cause(c,
                   "%" PRId64 " %s do not split %" PRId64
                   " ways. The input is cut into equal shards, which end in the middle of one",
                   count, what, ways);
    sbp_ways better =
        sbp_case_find_ways(c, count, ways, are_heads ? SBP_DEGREE_TENSOR : SBP_DEGREE_DATA);
    sbp_fix *fix =
        sbp_case_fix(c, "split them %s ways%s", better.words, are_heads ? "; in LiBai" : "");
    fix->traffic_bytes = 0;
    fix->code = sbp_print(
        c->arena,
        are_heads
            ? "train.dist.tensor_parallel_size=%" PRId64
            : "placement = flow.placement(placement.type, placement.ranks.reshape(-1, %" PRId64
              "))",
        better.chosen);
    sbp_case_fix(c, "gather that dimension before the reshape, at an all_gather each time")->code =
        sbp_print(c->arena,
                  "x = x.to_global(sbp=[flow.sbp.broadcast if s == flow.sbp.split(%d) else s for s "
                  "in x.sbp])",
                  dim);
}

/* The two local shapes agree in the dimensions that the reshape leaves alone. In the others, the
 * input is the whole output over the number of ways. */
void sbp_diagnose_local_reshape(sbp_case *c)
{
    const sbp_shape *local = c->incident->local;
    const sbp_shape *whole = c->to ? c->to : &c->incident->shape;
    if (local[0].dims < 0 || local[1].dims < 0 || whole->dims != local[1].dims) {
        c->finding->cause = "a reshape's input and output differ in their number of elements";
        sbp_case_fix(c, "check the target shape; if it is right, broadcast the input first")->code =
            c->dialect->replicate;
        sbp_case_note(c,
                      "the log lacks a shape: if the op is split, give its whole output as --to");
        return;
    }
    int dim = 0;
    while (dim + 1 < sbp_min(local[0].dims, local[1].dims) &&
           local[0].extent[dim] == local[1].extent[dim])
        dim++;
    double ways = (double)sbp_shape_elements(whole) / (double)sbp_shape_elements(&local[0]);
    for (int d = 0; d < whole->dims; d++)
        ways /= d == dim ? 1 : (double)whole->extent[d] / (double)local[1].extent[d];
    int64_t rounded = (int64_t)(ways + 0.5);
    if (dim < whole->dims && rounded > 1 && whole->extent[dim] % rounded != 0) {
        bool names_attention = c->finding->op && strstr(c->finding->op, "att");
        does_not_divide(c, whole->extent[dim],
                        dim == whole->dims - 2 && (whole->dims >= 4 || names_attention), dim,
                        rounded);
        return;
    }
    if (sbp_shape_equal(&local[1], whole) &&
        sbp_shape_elements(whole) % sbp_max(1, sbp_shape_elements(&local[0]))) {
        c->finding->verdict = SBP_VERDICT_UNKNOWN;
        sbp_case_cause(c,
                       "%s cannot be reshaped to %s. The output is not split, so the target shape "
                       "may be wrong",
                       sbp_shape_text(&local[0]).text, sbp_shape_text(whole).text);
        return;
    }
    sbp_case_cause(c, "a shard of the input, %s, does not fill the shard of the output, %s of %s",
                   sbp_shape_text(&local[0]).text, sbp_shape_text(&local[1]).text,
                   sbp_shape_text(whole).text);
    sbp_case_fix(c, "check the target shape; if it is right, broadcast the input first")->code =
        c->dialect->replicate;
}

void sbp_diagnose_local_shape(sbp_case *c)
{
    const sbp_shape *local = c->incident->local;
    const sbp_shape *whole = c->to ? c->to : c->shapes;
    int dim = 0;
    while (dim < local[0].dims && local[0].extent[dim] == local[1].extent[dim])
        dim++;
    bool is_located = local[0].dims == local[1].dims && dim < local[0].dims;
    sbp_case_cause(
        c, "%s. Most often a reshape before it split heads that do not divide",
        local[0].dims < 0
            ? "a shard's shape is not the one that its layout gives"
            : sbp_print(c->scratch, "a shard has shape %s where its layout gives %s%s",
                        sbp_shape_text(&local[0]).text, sbp_shape_text(&local[1]).text,
                        is_located ? sbp_print(c->scratch, ", in dimension %d", dim) : ""));
    if (is_located && whole && whole->dims == local[0].dims)
        sbp_case_note(c, "split the %" PRId64 " of dimension %d %s ways", whole->extent[dim], dim,
                      sbp_divisors_text(whole->extent[dim], 2).text);
    else
        sbp_case_note(c, "the log lacks the whole shape: give --shape for the sizes that work");
    sbp_case_fix(c, "make each split size a multiple of the devices that split it, or gather "
                    "before the reshape")
        ->code = c->dialect->replicate;
}
