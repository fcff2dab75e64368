/* OneFlow's messages about layouts, but for a mismatch. */
#include <ctype.h>
#include <string.h>

#include "diagnose/logs/oneflow/oneflow.h"
#include "diagnose/logs/reader.h"

#define BROADCAST_ALL "sbp=[flow.sbp.broadcast] * "

static const sbp_advice deep_mesh = {
    .cause = "OneFlow reshards only on meshes of one or two axes, and this has more",
    .fixes = {
        {"use a mesh of two axes, data by tensor; give each pipeline stage a placement of its own",
         "placement = flow.placement(placement.type, placement.ranks.reshape(-1, "
         "placement.ranks.shape[-1]))"}}};

static const sbp_advice no_route_in_graph = {
    .cause = "nn.Graph does not support this reshard on CPUs, or into a partial sum. That happens "
             "on a placement of three axes or more, when several of them change",
    .fixes = {{"reshard it before the graph: eager mode has the route",
               "x = x.to_global(sbp=sbp)"}},
    .note = "inside the graph, change one axis at a time, or use a placement of two axes"};

static const sbp_advice unsupported_boxing = {
    .cause = "a reshard is not supported. The message is cut short before its layouts",
    .note =
        "give the whole message, up to \"to_placement:\"; or go through broadcast on every axis",
    .is_unknown = true};

static const sbp_advice slice_boxing = {
    .cause = "nn.Graph reshards a tensor that is split unevenly on a placement of several axes. "
             "OneFlow's slice boxing aborts on that: a shard has $0 elements, and it expects $1",
    .fixes = {{"gather it before the graph: eager mode takes uneven shards",
               "x = x.to_global(" BROADCAST_ALL "len(x.sbp))"}},
    .note = "to keep it split, pad each split dimension to a multiple of its devices"};

static const sbp_advice partial_in_place = {
    .cause = "$op works in place, and an op in place cannot take a partial sum. It would have to "
             "change its input's layout",
    .fixes = {{"reduce it first, by all_reduce",
               "x = x.to_global(sbp=[flow.sbp.broadcast if s == flow.sbp.partial_sum else s for s "
               "in x.sbp])"}},
    .note = "or make a new tensor, as relu() does for relu_(): OneFlow then reduces by itself"};

static const sbp_advice no_such_dim = {
    .cause = "the sbp splits dimension $0, which a $1-D tensor lacks. Dimensions count from 0",
    .fixes = {{"split its last dimension instead",
               "x = x.to_global(sbp=[flow.sbp.split($2)] * len(x.sbp))"},
              {"keep it whole instead", "x = x.to_global(" BROADCAST_ALL "len(x.sbp))"}}};

static const sbp_advice local_and_global = {
    .cause = "a local tensor meets a global one. An op takes either kind, and never both",
    .fixes = {{"make the local one, y, global; every rank then has rank 0's values",
               "y = y.to_global(placement=x.placement, " BROADCAST_ALL "len(x.sbp))"}},
    .note = "a mask or a constant can be made global at once, with placement= and sbp="};

static const sbp_advice one_axis_only = {
    .cause = "the kernel takes a 1-D placement, and got a $0-D one",
    .fixes = {{"first bring its inputs to the same devices as one axis",
               "line = flow.placement(x.placement.type, x.placement.ranks.flatten())\n"
               "x = x.to_global(" BROADCAST_ALL
               "len(x.sbp)).to_global(line, flow.sbp.broadcast)"}}};

static const sbp_advice ranks_disagree = {
    .cause =
        "the ranks disagree: they gave to_global different layouts, placements or shapes. Every "
        "rank must make the same call, also one that is outside the placement",
    .fixes = {{"give all ranks the same arguments instead, such as",
               "x = x.to_global(placement, " BROADCAST_ALL "placement.ranks.ndim)"}},
    .note = "look for an sbp, a grad_sbp or a branch that depends on the rank"};

static const sbp_advice local_sizes = {
    .cause = "the ranks' local tensors are not the shards of one tensor. A split needs sizes that "
             "differ by at most 1, the larger first, and any other sbp needs equal shapes",
    .fixes = {{"make the whole tensor global instead, and let OneFlow split it",
               "x = whole.to_global(placement, " BROADCAST_ALL
               "placement.ranks.ndim).to_global(sbp=sbp)"}},
    .note = "or cut the data with flow.tensor_split, which gives such sizes"};

static const sbp_advice local_without_sbp = {
    .cause = "a local tensor becomes global only with both a placement and an sbp",
    .fixes = {{"give both instead; broadcast takes rank 0's values",
               "x = x.to_global(placement, " BROADCAST_ALL "placement.ranks.ndim)"}}};

static const sbp_advice no_such_rank = {
    .cause = "a placement names a rank that the job does not have",
    .fixes = {{"place it on the ranks that were started",
               "placement = flow.placement(\"cuda\" if flow.cuda.is_available() else \"cpu\", "
               "list(range(flow.env.get_world_size())))"}},
    .note = "or start more ranks, with the launcher's --nproc_per_node and --nnodes"};

/* Reads the next placement, wherever it starts. It goes into fixes, so it may hold no call. */
static bool scan_placement(const char **at, sbp_logged_placement *out, sbp_arena *arena)
{
    const char *start = sbp_scan_after(*at, "placement(");
    const char *end = start;
    for (int depth = 1; depth; end++) {
        if (!end || !*end || !(sbp_is_identifier_part(*end) || strchr("()[]{} ,=:'\"", *end)) ||
            (*end == '(' && end[-1] != '=' && end[-2] != '='))
            return false;
        depth += (*end == '(') - (*end == ')');
    }
    *out = (sbp_logged_placement){
        .code = sbp_print(arena, "flow.placement(%.*s", (int)(end - start), start), .position = -1};
    const char *ranks = sbp_scan_after(out->code, "ranks=");
    const char *hierarchy = sbp_scan_after(out->code, "hierarchy=");
    if (!ranks || !sbp_scan_ranks(ranks, &out->placement, arena))
        sbp_scan_mesh(&hierarchy, &out->placement.mesh);
    *at = end;
    if (sbp_scan_word(&end, "(positional"))
        sbp_scan_integer(&end, &out->position);
    return true;
}

/* A name may have run into the label that follows it, where a line was wrapped. */
static void scan_name_before(const char **out, const char *at, const char *label, sbp_arena *arena)
{
    const char *end = at ? strstr(at, label) : NULL;
    sbp_scan_name(SBP_AT(end ? sbp_print(arena, "%.*s", (int)(end - at), at) : at), out, arena);
}

/* The first "(3 vs 4)" or "(3 vs. 4)" of a failed check. */
static bool scan_compared(const char *text, int64_t *left, int64_t *right)
{
    for (const char *open = text; (open = strchr(open, '(')); open++) {
        const char *at = open + 1;
        int64_t pair[2];
        if (!sbp_scan_size(&at, &pair[0]) ||
            !(sbp_scan_word(&at, "vs.") || sbp_scan_word(&at, "vs")) ||
            !sbp_scan_size(&at, &pair[1]) || *at != ')' || pair[0] < 0 || pair[1] < 0)
            continue;
        *left = pair[0];
        *right = pair[1];
        return true;
    }
    return false;
}

static bool scan_compared_details(sbp_incident *out, const sbp_message *m)
{
    int64_t pair[2];
    if (!scan_compared(m->past, &pair[0], &pair[1]))
        return false;
    for (int side = 0; side < 2; side++)
        out->detail[side] = sbp_digits(m->arena, pair[side]);
    return true;
}

/* Some checks say only "(3 vs 4)", and a frame that comes later tells what was compared. */
static bool scan_checked_frame(sbp_incident *out, const sbp_message *m)
{
    out->line = m->last_error_line;
    return scan_compared(m->last_error, &out->size, &out->ways);
}

static bool scan_count_frame(sbp_incident *out, const sbp_message *m)
{
    out->detail[0] = "sbp";
    return scan_checked_frame(out, m) && out->size != out->ways && out->ways <= SBP_MAX_AXES;
}

static bool scan_reversed_count_frame(sbp_incident *out, const sbp_message *m)
{
    bool is_whole = scan_count_frame(out, m);
    int64_t axes = out->size;
    out->size = out->ways;
    out->ways = axes;
    return is_whole && axes <= SBP_MAX_AXES;
}

static bool scan_frame_of_check(sbp_incident *out, const sbp_message *m)
{
    out->line = m->last_error_line;
    return *m->last_error && sbp_scan_after(m->past, "in Check");
}

static void scan_blob(sbp_incident *out, const sbp_message *m, const char *next_label)
{
    scan_name_before(&out->op, sbp_scan_back(m->text, m->phrase, "op_name:"),
                     "blob_name:", m->arena);
    scan_name_before(&out->tensor, sbp_scan_back(m->text, m->phrase, "blob_name:"), next_label,
                     m->arena);
}

static bool scan_small_blob(sbp_incident *out, const sbp_message *m)
{
    sbp_mesh line = {.axes = 1};
    scan_blob(out, m, "shape:");
    sbp_scan_shape(SBP_AT(sbp_scan_back(m->text, m->phrase, "shape:")), &out->shape);
    sbp_scan_layout(SBP_AFTER(m->past, "nd sbp:"), &out->layout[0]);
    sbp_scan_mesh(SBP_AFTER(m->past, "parallel_hierarchy:"), &out->mesh);
    if (sbp_scan_integer(SBP_AFTER(m->past, "parallel_num:"), &line.size[0]) &&
        sbp_mesh_check(&line, NULL) == SBP_OK)
        out->mesh = line;
    return sbp_scan_dim(sbp_scan_after(m->past, "at axis"), out) && out->mesh.axes;
}

static bool scan_small_axis(sbp_incident *out, const sbp_message *m)
{
    sbp_scan_dim(sbp_scan_after(m->past, "("), out);
    sbp_scan_shape(SBP_AFTER(m->past, "logical_shape:"), &out->shape);
    scan_placement(SBP_AT(m->past), &out->placement[0], m->arena);
    out->mesh = out->placement[0].placement.mesh;
    return sbp_scan_layout(SBP_AFTER(m->past, "nd_sbp:"), &out->layout[0]);
}

static bool scan_uneven_blob(sbp_incident *out, const sbp_message *m)
{
    int64_t left = 0;
    int64_t zero = 0;
    scan_blob(out, m, "cannot split");
    if (scan_compared(m->text, &left, &zero))
        out->detail[0] = sbp_digits(m->arena, left);
    return sbp_scan_size(SBP_AFTER(m->past, ":"), &out->ways);
}

/* The shards before and after an all-to-all: each has one dimension whole that the other splits. */
static bool scan_uneven_exchange(sbp_incident *out, const sbp_message *m)
{
    const char *middle = sbp_scan_after(m->past, ") vs (");
    const char *at = middle ? sbp_scan_back(m->past, middle - 1, "(") : NULL;
    sbp_shape in;
    sbp_shape result;
    if (!at || !sbp_scan_shape(SBP_AT(at - 1), &in) ||
        !sbp_scan_shape(SBP_AT(middle - 1), &result) || in.dims != result.dims)
        return false;
    int from = -1;
    int to = -1;
    sbp_shape whole = in;
    for (int d = 0; d < in.dims; d++) {
        whole.extent[d] = sbp_max(in.extent[d], result.extent[d]);
        if (in.extent[d] < result.extent[d])
            from = d;
        if (in.extent[d] > result.extent[d])
            to = d;
    }
    if (from < 0 || to < 0 || sbp_shape_check(&whole, NULL) != SBP_OK)
        return false;
    /* A balanced shard is within 1 of the whole over the ways. */
    int64_t least = sbp_max(whole.extent[from] / (in.extent[from] + 1),
                            whole.extent[to] / (result.extent[to] + 1)) +
                    1;
    out->mesh = (sbp_mesh){.axes = 1, .size = {(int)sbp_min(sbp_max(2, least), SBP_MAX_DEVICES)}};
    out->shape = whole;
    bool source_is_even = whole.extent[from] % out->mesh.size[0] == 0;
    out->layout[0] = sbp_layout_everywhere(1, source_is_even ? to : from);
    if (!source_is_even)
        out->layout[1] = sbp_layout_everywhere(1, to);
    return true;
}

static bool scan_bare_check(sbp_incident *out, const sbp_message *m)
{
    const char *at = sbp_scan_after(m->past, "op_name");
    sbp_scan_word(&at, ":");
    return sbp_scan_name(&at, &out->op, m->arena);
}

static void blame_partial_in_place(sbp_incident *out)
{
    out->kind = SBP_INCIDENT_ADVISED;
    out->advice = &partial_in_place;
}

/* Eager mode names an op "relu6", and asks for a layout only of one that works in place. */
static bool scan_empty_signature(sbp_incident *out, const sbp_message *m)
{
    if (!sbp_scan_name(SBP_AFTER(m->past, "for"), &out->op, m->arena))
        return false;
    if (!strpbrk(out->op, "-.") && isdigit((unsigned char)out->op[strlen(out->op) - 1]))
        blame_partial_in_place(out);
    return true;
}

/* The layout that was asked for comes after all candidates, many lines on. */
static bool scan_filtered(sbp_incident *out, const sbp_message *m)
{
    const char *at = sbp_scan_back(m->text, m->phrase > m->text ? m->phrase - 1 : m->text, " ");
    if (at != m->phrase && m->text != m->phrase)
        sbp_scan_name(SBP_AT(at ? at : m->text), &out->op, m->arena);
    const char *hint = sbp_scan_after(m->past, "with sbp hint");
    if (!sbp_scan_after(hint, "partial_sum_parallel"))
        return false;
    blame_partial_in_place(out);
    return true;
}

static bool scan_no_boxing(sbp_incident *out, const sbp_message *m)
{
    const char *at = m->past;
    if (sbp_scan_word(&at, "a hierarchy")) {
        out->kind = SBP_INCIDENT_ADVISED;
        out->advice = &deep_mesh;
        return true;
    }
    return sbp_scan_layout(&at, &out->layout[0]) &&
           sbp_scan_layout(SBP_AFTER(at, "->"), &out->layout[1]);
}

static bool scan_no_route(sbp_incident *out, const sbp_message *m)
{
    sbp_scan_layout(SBP_AFTER(m->past, "from_nd_sbp:"), &out->layout[0]);
    sbp_scan_layout(SBP_AFTER(m->past, "to_nd_sbp:"), &out->layout[1]);
    scan_placement(SBP_AFTER(m->past, "from_placement:"), &out->placement[0], m->arena);
    out->mesh = out->placement[0].placement.mesh;
    return scan_placement(SBP_AFTER(m->past, "to_placement:"), &out->placement[1], m->arena);
}

static bool scan_two_placements(sbp_incident *out, const sbp_message *m)
{
    const char *at = m->past;
    sbp_scan_name(SBP_AT(sbp_scan_back(m->text, m->phrase, "module/op_name:")), &out->op, m->arena);
    return scan_placement(&at, &out->placement[0], m->arena) &&
           scan_placement(&at, &out->placement[1], m->arena);
}

static bool scan_in_place(sbp_incident *out, const sbp_message *m)
{
    const char *at = sbp_scan_after(m->past, "non-inplace.");
    out->detail[0] = "x = x + y  # for x += y, x.add_(y) or inplace=True";
    return sbp_scan_layout(&at, &out->layout[0]) &&
           sbp_scan_layout(SBP_AFTER(at, "vs"), &out->layout[1]);
}

static bool scan_reshape(sbp_incident *out, const sbp_message *m)
{
    scan_name_before(&out->op, sbp_scan_after(m->past, "op_name:"), "input shape", m->arena);
    sbp_scan_shape(SBP_AFTER(m->past, "input shape is :"), &out->local[0]);
    sbp_scan_shape(SBP_AFTER(m->past, "output shape is :"), &out->local[1]);
    const char *at = sbp_scan_after(m->past, "logical shape is");
    sbp_scan_word(&at, ":");
    return sbp_scan_shape(&at, &out->shape);
}

static bool scan_local_shape(sbp_incident *out, const sbp_message *m)
{
    const char *at = sbp_scan_after(m->past, "op name");
    if (!sbp_scan_word(&at, "Python Stack")) /* some versions print the caller there */
        sbp_scan_name(&at, &out->op, m->arena);
    return out->local[0].dims >= 0;
}

static bool scan_split_axis(sbp_incident *out, const sbp_message *m)
{
    int dims = 0;
    if (!sbp_scan_integer(SBP_AFTER(m->past, ","), &dims))
        return false;
    out->detail[1] = sbp_digits(m->arena, dims);
    out->detail[2] = dims > 0 ? sbp_digits(m->arena, dims - 1) : NULL;
    return sbp_scan_digits(SBP_AFTER(m->past, "but got"), &out->detail[0], m->arena);
}

static bool scan_axes(sbp_incident *out, const sbp_message *m)
{
    return sbp_scan_back(m->text, m->phrase, "ierarchy") &&
           sbp_scan_digits(SBP_AT(m->past), &out->detail[0], m->arena);
}

static bool scan_attributes(sbp_incident *out, const sbp_message *m)
{
    return sbp_scan_name(SBP_AFTER(m->past, "op_type_name:"), &out->op, m->arena);
}

// clang-format off
#define FRAME(text, incident, scanner) \
    {.words = (text), .kind = (incident), .scan = (scanner), .is_common = true}
#define FRAME_OF_CHECK(text) \
    {.words = (text), .advice = &ranks_disagree, .scan = scan_frame_of_check, .is_common = true}
// clang-format on

const sbp_phrase sbp_oneflow_messages[] = {
    SBP_MESSAGE("matched_sbp_signature != nullptr", SBP_INCIDENT_BARE_CHECK, scan_bare_check),
    SBP_MESSAGE("Empty sbp signature after filtering", SBP_INCIDENT_FILTERED, scan_empty_signature),
    SBP_MESSAGE("has no maching sbp after", SBP_INCIDENT_FILTERED, scan_filtered),
    SBP_MESSAGE("has no matching sbp after", SBP_INCIDENT_FILTERED, scan_filtered),
    {.words = "op_type_name:", .read = sbp_log_read_sequel},
    {.words = "with sbp hint", .read = sbp_log_read_sequel},
    SBP_MESSAGE("cannot be splitted by", SBP_INCIDENT_TOO_SMALL, scan_small_blob),
    SBP_MESSAGE("Expected size at split axis", SBP_INCIDENT_TOO_SMALL, scan_small_axis),
    SBP_MESSAGE("Check failed: bs.At(id).size() > 0", SBP_INCIDENT_TOO_SMALL, NULL),
    FRAME("in Get1dHierarchyPhysicalShape", SBP_INCIDENT_TOO_SMALL, scan_checked_frame),
    SBP_MESSAGE("cannot split blob by parallel", SBP_INCIDENT_UNEVEN, scan_uneven_blob),
    FRAME("elem_cnt() == out", SBP_INCIDENT_UNEVEN, scan_uneven_exchange),
    SBP_ADVISED("_slice.shape().elem_cnt()", slice_boxing, scan_compared_details),
    FRAME("placed_nd_sbp.cpp", SBP_INCIDENT_LAYOUT_COUNT, scan_count_frame),
    FRAME("hierarchical_parallel_cast_op.cpp", SBP_INCIDENT_LAYOUT_COUNT, scan_count_frame),
    FRAME("in GetPhysicalShape", SBP_INCIDENT_LAYOUT_COUNT, scan_reversed_count_frame),
    SBP_ADVISED("Split axis out of range", no_such_dim, scan_split_axis),
    SBP_MESSAGE("Boxing does not support", SBP_INCIDENT_NO_ROUTE, scan_no_boxing),
    SBP_MESSAGE("global-to-global not supported", SBP_INCIDENT_NO_ROUTE, scan_no_route),
    SBP_MESSAGE("consistent-to-consistent not supported", SBP_INCIDENT_NO_ROUTE, scan_no_route),
    SBP_ADVISED("Partial SBP in the consumer or", no_route_in_graph, NULL),
    {.words = "BoxingNotSupportedException", .advice = &unsupported_boxing, .is_vague = true},
    SBP_MESSAGE("Expected all tensors to be on the same placement", SBP_INCIDENT_TWO_PLACEMENTS,
                scan_two_placements),
    SBP_MESSAGE("The input sbp is not valid for an inplace", SBP_INCIDENT_IN_PLACE, scan_in_place),
    SBP_MESSAGE("Reshape infer ERROR!", SBP_INCIDENT_LOCAL_RESHAPE, scan_reshape),
    SBP_MESSAGE("check physical shape failed", SBP_INCIDENT_LOCAL_SHAPE, scan_local_shape),
    {.words = "Check failed: (physical.shape()) ==",
     .kind = SBP_INCIDENT_LOCAL_SHAPE,
     .is_vague = true},
    SBP_ADVISED("Got input tensors with inconsistent attributes", local_and_global,
                scan_attributes),
    {.words = "NumAxes() == 1 (", .advice = &one_axis_only, .scan = scan_axes, .is_common = true},
    {.words = "NumAxes()) == (1) (",
     .advice = &one_axis_only,
     .scan = scan_axes,
     .is_common = true},
    FRAME_OF_CHECK("consistency_check.cpp"),
    FRAME_OF_CHECK("sync_symbol_nd_sbp.cpp"),
    FRAME_OF_CHECK("sync_symbol_parallel_desc.cpp"),
    SBP_ADVISED("Check failed: stat->size <= max_size", ranks_disagree, NULL),
    SBP_ADVISED("Check failed: stat->size >= msg.size", ranks_disagree, NULL),
    SBP_ADVISED("Inconsistent parallel description", ranks_disagree, NULL),
    SBP_ADVISED("must be same or match balanced split", local_sizes, NULL),
    SBP_ADVISED("Expected input of each rank must have the same", local_sizes, NULL),
    SBP_ADVISED("must have placement and sbp parameters", local_without_sbp, NULL),
    SBP_ADVISED("because rank must be less than world size", no_such_rank, NULL),
    {0}};
