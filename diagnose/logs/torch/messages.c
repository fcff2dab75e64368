/* The messages of PyTorch's DTensor. Most are followed by a line "Sharding propagation failed",
 * which has the op, its inputs and the mesh. */
#include <ctype.h>
#include <string.h>

#include "diagnose/logs/reader.h"

#define REPLICATED_LIKE_X "x.device_mesh, [Replicate()] * x.device_mesh.ndim)"

static const sbp_advice no_rule = {
    .cause = "$op has no sharding rule, so DTensor cannot tell which placements it takes and gives",
    .fixes = {{"run it on the whole tensor, by all_gather; the result is a plain tensor",
               "x = x.full_tensor()"},
              {"register a rule. This one replicates; add a pair for each split that the op allows",
               "from torch.distributed.tensor.experimental import register_sharding\n"
               "@register_sharding(torch.ops.$0)\n"
               "def rule(*args, **kwargs):\n"
               "    return [([Replicate()], [Replicate() if hasattr(a, \"placements\") else None "
               "for a in args])]"}}};

static const sbp_advice two_meshes = {
    .cause =
        "the inputs of $op lie on two meshes{, $0 and $1}. DTensor moves nothing between meshes",
    .fixes = {{"gather one input, and replicate it on the other's mesh",
               "y = DTensor.from_local(y.full_tensor(), " REPLICATED_LIKE_X}},
    .note =
        "to keep both split, put them on one mesh with all dimensions, and Replicate() on those "
        "that a tensor does not use"};

static const sbp_advice to_other_mesh = {
    .cause = "redistribute changes a DTensor's placements, and cannot take it to another mesh",
    .fixes = {{"gather it, and replicate it on the other mesh",
               "x = DTensor.from_local(x.full_tensor(), other, [Replicate()] * other.ndim)"}}};

static const sbp_advice mixed = {
    .cause =
        "a plain torch.Tensor meets a DTensor in $op. DTensor cannot tell how the plain one lies",
    .fixes = {{"if the plain one is whole and equal on all ranks, say so. Here it is y, and the "
               "DTensor is x",
               "y = DTensor.from_local(y, " REPLICATED_LIKE_X}},
    .note = "if y is this rank's shard, give its placements there. In an optimizer or in clipping, "
            "look for a parameter that was never sharded"};

static const sbp_advice no_such_dim = {
    .cause = "a placement shards dimension $0, which a $1-D tensor lacks. Dimensions count from 0",
    .fixes = {{"shard its last dimension instead",
               "placements = [Shard($2) if p == Shard($0) else p for p in placements]"},
              {"replicate it there instead",
               "placements = [Replicate() if p == Shard($0) else p for p in placements]"}}};

static const sbp_advice to_partial = {
    .cause = "redistribute cannot make this Partial placement: it comes from ops that sum over a "
             "sharded dimension",
    .fixes = {{"replicate it instead",
               "x = x.redistribute(placements=[Replicate()] * x.device_mesh.ndim)"}},
    .note = "if each rank does hold one term of a sum, use DTensor.from_local(term, mesh, "
            "[Partial()])"};

static const sbp_advice mesh_too_large = {
    .cause = "the mesh has $1 ranks, and the job has $0",
    .fixes =
        {{"make the mesh's sizes multiply to $0, as in",
          "mesh = init_device_mesh(\"cuda\" if torch.cuda.is_available() else \"cpu\", ($0,))"}},
    .note = "or start $1 ranks, with torchrun's --nproc-per-node and --nnodes"};

static const sbp_advice uneven_parameter = {
    .cause = "FSDP with tensor parallelism needs even shards, and a parameter's $0 rows do not "
             "split into $1 shards",
    .fixes = {{"if it is the embedding, pad the vocabulary before the model is sharded",
               "model.resize_token_embeddings($2)"}},
    .note = "or choose sizes for FSDP and tensor parallelism whose product divides $0"};

/* "S(0)RP(sum)", or "(Shard(dim=0), Partial(sum))". Any reduction but a sum is read as P(max). */
static bool scan_placements(const char **at, sbp_layout *out)
{
    const char *next = *at;
    sbp_layout layout = {0};
    bool is_bracketed = sbp_scan_word(&next, "(");
    while (next && layout.axes < SBP_MAX_AXES) {
        next += strspn(next, " ,");
        int *state = &layout.on[layout.axes];
        if (sbp_scan_word(&next, "Replicate()") || sbp_scan_word(&next, "R")) {
            *state = SBP_BROADCAST;
            layout.axes++;
            continue;
        }
        size_t name = strcspn(next, "() ");
        const char *close = strchr(next, ')');
        if (!name || next[name] != '(' || !close)
            break;
        const char *inside = next + name + 1;
        sbp_scan_word(&inside, "dim=");
        if (*next == 'P' || memchr(next, 'P', name))
            *state = sbp_scan_word(&inside, "sum)") ? SBP_PARTIAL : SBP_PARTIAL_MAX;
        else if (!sbp_scan_integer(&inside, state) || *state < 0 || *state >= SBP_MAX_DIMS)
            return false;
        layout.axes++;
        next = close + 1;
        if (*next == '[') /* the order of nested splits */
            next += strspn(next, "[0123456789]");
    }
    if (!layout.axes || (is_bracketed && !sbp_scan_word(&next, ")")))
        return false;
    *out = layout;
    *at = next;
    return true;
}

/* "Spec(f32[8, 8](S(0)))", or in older versions "Spec(S(0) on (8, 8))". */
static bool scan_spec(const char **at, sbp_incident *out)
{
    const char *next = *at;
    sbp_shape shape;
    sbp_layout layout;
    const sbp_dtype *dtype = NULL;
    if (!sbp_scan_word(&next, "Spec("))
        return false;
    bool is_read = sbp_scan_dtype(&next, &dtype)
                       ? sbp_scan_shape(&next, &shape) && scan_placements(&next, &layout)
                       : scan_placements(&next, &layout) && sbp_scan_word(&next, "on") &&
                             sbp_scan_shape(&next, &shape);
    if (!is_read || !sbp_scan_word(&next, ")"))
        return false;
    out->shape = shape;
    out->layout[0] = layout;
    out->dtype = dtype;
    *at = next;
    return true;
}

/* After "DeviceMesh(": "(dp=2, tp=4), 'cuda'", "(2, 4), 'cuda'", or in older versions
 * "'cuda', [[0, 1], [2, 3]], mesh_dim_names=('dp', 'tp')", where the device may be left out. */
static bool scan_mesh(const char *at, sbp_incident *out, sbp_arena *arena)
{
    sbp_placement ranks;
    if (sbp_scan_identifier(&at, &out->device, arena) || sbp_scan_word(SBP_AT(at), "[")) {
        sbp_scan_word(&at, ",");
        if (!sbp_scan_ranks(at, &ranks, arena))
            return false;
        out->mesh = ranks.mesh;
        at += strspn(at, "[]0123456789, ");
        bool has_names = sbp_scan_word(&at, "mesh_dim_names=(");
        for (int a = 0; has_names && a < out->mesh.axes; a++, sbp_scan_word(&at, ","))
            if (!sbp_scan_identifier(&at, &out->axis_name[a], arena))
                return false;
        return true;
    }
    if (!sbp_scan_mesh(&at, &out->mesh) &&
        !(sbp_scan_word(&at, "(") && sbp_scan_named_mesh(&at, out, arena) &&
          sbp_scan_word(&at, ")")))
        return false;
    return sbp_scan_word(&at, ",") && sbp_scan_identifier(&at, &out->device, arena);
}

/* Gives what follows the op's first input, or NULL. Older versions have this line first. */
static const char *scan_propagation(sbp_incident *out, const sbp_message *m, bool *is_whole)
{
    const char *at = sbp_scan_after(m->past, "Sharding propagation failed");
    if (!at && sbp_scan_back(m->text, m->phrase, "Error:"))
        at = sbp_scan_before(m, "Sharding propagation failed on op");
    else if (!sbp_scan_word(&at, "for") && !sbp_scan_word(&at, "on op"))
        at = NULL;
    *is_whole = false;
    sbp_scan_word(&at, "Op(op=");
    if (!sbp_scan_identifier(&at, &out->op, m->arena))
        return NULL;
    at = strstr(at, "Spec(");
    if (!scan_spec(&at, out))
        return NULL;
    *is_whole = scan_mesh(sbp_scan_after(at, "DeviceMesh("), out, m->arena) ||
                sbp_scan_mesh(SBP_AFTER(at, "@ mesh:"), &out->mesh);
    return at;
}

static bool scan_view(sbp_incident *out, const sbp_message *m)
{
    bool is_whole = false;
    const char *at = sbp_scan_after(m->past, "(size");
    if (sbp_scan_size(&at, &out->size))
        sbp_scan_size(SBP_AFTER(at, "(size"), &out->ways);
    else if (sbp_scan_size(SBP_AT(m->past), &out->size))
        sbp_scan_size(SBP_AFTER(m->past, "mesh dimension"), &out->ways);
    at = scan_propagation(out, m, &is_whole);
    if (sbp_scan_word(&at, ","))
        sbp_scan_target(&at, &out->shape, &out->other_shape);
    return is_whole;
}

/* "x = x.clamp(None, 1)" for clamp_, if the other arguments are numbers or DTensors. The log leaves
 * out keywords, so this is for ops that have none which changes the values. */
static const char *call_anew(const sbp_incident *in, const char *at, sbp_arena *arena)
{
    const char *name = sbp_scan_after(in->op, "aten.");
    const char *end = name ? strstr(name, "_.") : NULL;
    bool is_plain = false;
    for (const char *const *op =
             SBP_WORDS("abs", "clamp", "clamp_max", "clamp_min", "cumprod", "cumsum", "exp", "log",
                       "masked_fill", "mul", "neg", "pow", "reciprocal", "relu", "rsqrt", "sigmoid",
                       "sqrt", "tanh", "tril", "triu");
         end && *op; op++)
        is_plain |= strlen(*op) == (size_t)(end - name) && strncmp(name, *op, strlen(*op)) == 0;
    if (!is_plain)
        return NULL;
    const char *arguments = "";
    sbp_incident input = *in;
    for (const char *tensors = "yz"; sbp_scan_word(&at, ",");) {
        const char *word = NULL;
        bool is_negative = sbp_scan_word(&at, "-");
        if (*tensors && scan_spec(&at, &input))
            word = sbp_print(arena, "%c", *tensors++);
        else if (!sbp_scan_identifier(&at, &word, arena) || at[-1] == '\'' ||
                 !(isdigit((unsigned char)*word) || strstr("None True False", word)))
            return NULL;
        arguments = sbp_join(arena, arguments, ", ",
                             sbp_print(arena, "%s%s", is_negative ? "-" : "", word));
    }
    return *at == ')' ? sbp_print(arena, "x = x.%.*s(%s)", (int)(end - name), name, arguments)
                      : NULL;
}

static bool scan_in_place(sbp_incident *out, const sbp_message *m)
{
    bool is_whole = false;
    sbp_scan_op_before(out, m);
    scan_placements(SBP_AFTER(m->past, "has placement"), &out->layout[0]);
    const char *rest = scan_propagation(out, m, &is_whole);
    out->detail[0] = is_whole ? call_anew(out, rest, m->arena) : NULL;
    return is_whole;
}

static bool scan_no_rule(sbp_incident *out, const sbp_message *m)
{
    if (sbp_scan_op_before(out, m) && strchr(out->op, '.'))
        out->detail[0] = out->op;
    return true;
}

static bool scan_mixed(sbp_incident *out, const sbp_message *m)
{
    if (sbp_scan_op_before(out, m) && !strchr(out->op, '.')) /* the exception's name */
        out->op = NULL;
    return true;
}

static bool scan_two_meshes(sbp_incident *out, const sbp_message *m)
{
    const char *at = m->phrase;
    const char *op = sbp_scan_back(m->text, m->phrase, "Cannot run");
    if (!op)
        op = sbp_scan_back(m->text, m->phrase, "All operands in");
    const char *after = m->past;
    if (!op)
        op = sbp_scan_word(&after, "on") ? after : strstr(m->text, "aten.");
    sbp_scan_identifier(&op, &out->op, m->arena);
    for (int side = 0; side < 2; side++) {
        sbp_incident own = SBP_INCIDENT_INIT(0);
        at = sbp_scan_after(at, "DeviceMesh(");
        if (!scan_mesh(at, &own, m->arena))
            return false;
        const char *sizes = "";
        for (int a = 0; a < own.mesh.axes; a++)
            sizes = sbp_join(m->arena, sizes, ", ",
                             sbp_print(m->arena, "%s%s%d", own.axis_name[a] ? own.axis_name[a] : "",
                                       own.axis_name[a] ? "=" : "", own.mesh.size[a]));
        out->detail[side] = sbp_print(m->arena, "(%s)", sizes);
    }
    return true;
}

static bool scan_count(sbp_incident *out, const sbp_message *m)
{
    out->detail[0] = "placement";
    return sbp_scan_size(SBP_AFTER(m->past, "placements length:"), &out->size) &&
           sbp_scan_size(SBP_AFTER(m->past, "ndim:"), &out->ways);
}

static bool keep_dims(sbp_incident *out, sbp_arena *arena, int dim, int dims)
{
    out->detail[0] = sbp_print(arena, "%d", dim);
    out->detail[1] = sbp_print(arena, "%d", dims);
    out->detail[2] = dims > 0 ? sbp_print(arena, "%d", dims - 1) : NULL;
    return true;
}

static bool scan_sharding_dim(sbp_incident *out, const sbp_message *m)
{
    int dim = 0;
    int dims = 0;
    return sbp_scan_integer(SBP_AT(sbp_scan_back(m->text, m->phrase, "Sharding dim")), &dim) &&
           sbp_scan_integer(SBP_AT(m->past), &dims) && keep_dims(out, m->arena, dim, dims);
}

/* Any op may say this, so it must come from the code that shards. */
static bool scan_dim_out_of_range(sbp_incident *out, const sbp_message *m)
{
    int dim = 0;
    int last = 0;
    const char *frame = sbp_scan_last_frame(m);
    return sbp_scan_after(frame, "placement_types.py") &&
           sbp_scan_integer(SBP_AFTER(m->past, ","), &last) &&
           sbp_scan_integer(SBP_AFTER(m->past, "but got"), &dim) && last < SBP_MAX_DIMS &&
           keep_dims(out, m->arena, dim, last + 1);
}

static bool scan_world(sbp_incident *out, const sbp_message *m)
{
    sbp_scan_digits(SBP_AT(m->past), &out->detail[0], m->arena);
    return sbp_scan_digits(SBP_AFTER(m->past, "but found"), &out->detail[1], m->arena);
}

static bool scan_uneven_parameter(sbp_incident *out, const sbp_message *m)
{
    int64_t size = 0;
    int64_t shards = 0;
    if (!sbp_scan_size(SBP_AFTER(m->past, "has size"), &size) ||
        !sbp_scan_size(SBP_AFTER(m->past, "sharded into"), &shards) || shards < 1)
        return false;
    const int64_t details[] = {size, shards, sbp_round_up(size, shards)};
    for (int d = 0; d < SBP_COUNT(details); d++)
        out->detail[d] = sbp_digits(m->arena, details[d]);
    return true;
}

/* A view as [batch, positions, heads, depth] of a tensor that has less than the heads. */
static bool scan_invalid_view(sbp_incident *out, const sbp_message *m)
{
    const char *start = sbp_scan_back(m->text, m->phrase, "shape '");
    const char *end = m->past;
    sbp_shape *target = &out->other_shape;
    if (!sbp_scan_extents(SBP_AT(start), target) || target->dims != 4 ||
        !sbp_scan_size(&end, &out->size) || out->size < 1)
        return false;
    const int64_t *extent = target->extent;
    if (extent[0] < 1 || extent[1] < 1 || extent[3] < 4 || out->size % (extent[0] * extent[1]))
        return false;
    int64_t width = out->size / (extent[0] * extent[1]);
    bool is_share = width % extent[3] == 0 && extent[2] > width / extent[3] &&
                    extent[2] % (width / extent[3]) == 0;
    const char *last_frame = sbp_scan_last_frame(m);
    bool are_queries = sbp_scan_after(last_frame, "q_proj") || sbp_scan_after(last_frame, "query");
    out->quantity = are_queries ? SBP_QUANTITY_HEADS : SBP_QUANTITY_KEY_VALUE_HEADS;
    out->detail[0] = sbp_print(m->arena, "shape '%.*s' is invalid for input of size %lld",
                               (int)strspn(start, "[]0123456789-, "), start, (long long)out->size);
    return is_share ||
           (width % extent[3] != 0 && (extent[2] <= 1 || extent[2] * extent[3] % width == 0));
}

// clang-format off
#define VIEW(text) {.words = (text), .kind = SBP_INCIDENT_RESHAPE, .scan = scan_view}
// clang-format on

const sbp_phrase sbp_torch_phrases[] = {
    {.words = "Sharding propagation failed", .read = sbp_log_read_sequel},
    VIEW("Cannot unflatten unevenly"),
    VIEW("Cannot flatten unevenly"),
    VIEW("would remove or reshape sharded"),
    VIEW("Attempted to flatten"),
    VIEW("Resulting dimension size"),
    VIEW("Attempted to split the sharded"),
    {.words = "is invalid for input of size",
     .kind = SBP_INCIDENT_PART_OF_HEAD,
     .scan = scan_invalid_view,
     .is_common = true},
    {.words = "in-place operations that require placement",
     .kind = SBP_INCIDENT_IN_PLACE,
     .scan = scan_in_place},
    {.words = "must have the same length as `device_mesh.ndim`",
     .kind = SBP_INCIDENT_LAYOUT_COUNT,
     .scan = scan_count},
    {.words = "mesh dimension does not match the length of placements",
     .kind = SBP_INCIDENT_LAYOUT_COUNT,
     .scan = scan_count},
    SBP_ADVISED("does not have a sharding strategy", no_rule, scan_no_rule),
    SBP_ADVISED("on inputs with different meshes", two_meshes, scan_two_meshes),
    SBP_ADVISED("must have the same mesh", two_meshes, scan_two_meshes),
    SBP_ADVISED("does not support cross-mesh operation", two_meshes, scan_two_meshes),
    SBP_ADVISED("FSDP+TP sharding does not support uneven", uneven_parameter,
                scan_uneven_parameter),
    SBP_ADVISED("Cross device mesh comm", to_other_mesh, NULL),
    SBP_ADVISED("got mixed torch.Tensor and DTensor", mixed, scan_mixed),
    SBP_ADVISED("greater than tensor ndim", no_such_dim, scan_sharding_dim),
    {.words = "Dimension out of range",
     .advice = &no_such_dim,
     .scan = scan_dim_out_of_range,
     .is_common = true},
    SBP_ADVISED("Can not redistribute from", to_partial, NULL),
    SBP_ADVISED("Can not redistribute to Partial", to_partial, NULL),
    SBP_ADVISED("not be bigger than default world size", mesh_too_large, scan_world),
    {0}};
