/* JAX's messages about arrays whose shardings do not suit their shapes or an op. */
#include <string.h>

#include "diagnose/logs/jax/specs.h"
#include "diagnose/logs/reader.h"

#define ROWS_OF_X "*jax.typeof(x).sharding.spec[:-1]"

#define PARTIAL_PRODUCT                                                                            \
    "the product sums over a dimension that is split, so its result is a partial sum on $0. JAX "  \
    "leaves it to you how that is reduced"
#define ALL_REDUCE                                                                                 \
    "name the result's sharding instead. This is an all_reduce, which leaves it whole on $0"

static const sbp_advice partial_product = {
    .cause = PARTIAL_PRODUCT,
    .fixes = {{ALL_REDUCE, "out = jnp.matmul(x, y, out_sharding=P(" ROWS_OF_X "))"},
              {"or a reduce_scatter instead, with half the traffic, which leaves a matrix's "
               "columns split",
               "out = jnp.matmul(x, y, out_sharding=P(" ROWS_OF_X ", *[$1][:y.ndim - 1]))"}},
    .note = "jnp.dot, jnp.einsum and lax.dot_general take out_sharding too"};

static const sbp_advice partial_einsum = {
    .cause = PARTIAL_PRODUCT,
    .fixes = {{ALL_REDUCE, "out = jnp.einsum(subscripts, x, y, out_sharding=P())"}},
    .note = "list the result's split dimensions in that spec to keep them so. With $1 among them, "
            "it is a reduce_scatter, with half the traffic"};

static const sbp_advice partial_gather = {
    .cause = "each device has only some of the rows that are looked up, so the result is a partial "
             "sum on $0. JAX leaves it to you how that is reduced",
    .fixes = {{ALL_REDUCE, "out = x.at[index].get(out_sharding=P($2))"},
              {"or a reduce_scatter instead, with half the traffic, if $0 divides the columns",
               "out = x.at[index].get(out_sharding=P($1))"}}};

static const sbp_advice unclear_gather = {
    .cause = "JAX cannot tell how the result of this indexing is sharded",
    .fixes = {{"name the result's sharding instead", "out = x.at[index].get(out_sharding=P($2))"}}};

static const sbp_advice unclear_scatter = {
    .cause = "JAX cannot tell how the result of this update by index is sharded",
    .fixes = {{"keep the array's own sharding instead; .add and the others take that too",
               "out = x.at[index].set(y, out_sharding=jax.typeof(x).sharding.spec)"}}};

static const sbp_advice two_meshes = {
    .cause = "the inputs lie on two meshes, or on other devices than the mesh in force. One "
             "computation runs on one list of devices",
    .fixes = {{"replicate one input on the other's mesh",
               "y = jax.device_put(y, NamedSharding(x.sharding.mesh, P()))"}}};

static const sbp_advice jit_argument = {
    .cause = "an argument lies otherwise than in_shardings says, and jit does not move it",
    .fixes = {{"move it to that sharding first", "x = jax.device_put(x, sharding)"}},
    .note = "or leave in_shardings out: jit then takes each argument as it lies"};

static const sbp_advice map_argument = {
    .cause = "an argument lies otherwise than in_specs says{: as $1, and not as $0}. shard_map "
             "does not move it",
    .fixes = {{"move it to that sharding first", "x = jax.sharding.reshard(x, $0)"}},
    .note = "or leave in_specs out: shard_map then takes each argument as it lies"};

static bool scan_uneven(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    sbp_scan_dim(m->past, out);
    if (!sbp_scan_size(SBP_AFTER(m->past, "is partitioned"), &out->ways))
        sbp_scan_size(SBP_AFTER(m->past, "divisible by"), &out->ways);
    bool is_whole = sbp_scan_shape(SBP_AFTER(m->past, "shape:"), &out->shape);
    is_whole &= sbp_scan_spec(SBP_AFTER(m->text, "spec="), out, 0, m->arena);
    out->order[0].dims = (int)sbp_max(0, out->shape.dims);
    sbp_specs_end(out);
    return is_whole;
}

static bool scan_shard_map(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    out->is_layout_fixed = true;
    const char *at = sbp_scan_after(m->past, "has shape");
    if (sbp_scan_mesh(&at, &out->mesh) && (at = sbp_scan_after(at, "axis names ("))) {
        memset((void *)out->axis_name, 0, sizeof out->axis_name);
        for (int a = 0; a < out->mesh.axes; a++, sbp_scan_word(&at, ","))
            sbp_scan_identifier(&at, &out->axis_name[a], m->arena);
    }
    sbp_scan_array_type(SBP_AFTER(m->past, "of shape"), out, 0, m->arena);
    out->layout[0].axes = 0;
    at = sbp_scan_after(m->past, "of value");
    bool is_whole = sbp_scan_spec(&at, out, 0, m->arena) &&
                    sbp_scan_dim(sbp_scan_after(at, "maps array axis"), out);
    sbp_specs_end(out);
    return is_whole;
}

static bool scan_reshape(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    out->op = "reshape";
    sbp_scan_array_type(SBP_AFTER(m->past, "operand type:"), out, 0, m->arena);
    if (!out->layout[0].axes && sbp_scan_shape(SBP_AFTER(m->past, "operand shape:"), &out->shape))
        sbp_scan_spec(SBP_AFTER(m->past, "operand spec:"), out, 0, m->arena);
    sbp_specs_end(out);
    return sbp_scan_target(SBP_AFTER(m->past, "new sizes:"), &out->shape, &out->other_shape);
}

static bool splits_nothing(const sbp_layout *layout)
{
    return !sbp_layout_dims(layout);
}

/* Of more than two inputs, those that are split come first. */
static bool scan_two_inputs(sbp_incident *out, const sbp_message *m, const char *at,
                            bool (*scan)(const char **, sbp_incident *, int, sbp_arena *))
{
    int side = 0;
    while (side < 2 && scan(&at, out, side, m->arena)) {
        side += !splits_nothing(&out->layout[side]);
        sbp_scan_word(&at, ",");
    }
    sbp_specs_end(out);
    return side == 2;
}

static bool scan_broadcast(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    sbp_scan_op_before(out, m);
    bool is_whole = scan_two_inputs(out, m, sbp_scan_after(m->past, ":"), sbp_scan_spec);
    for (int side = 0; side < 2; side++)
        out->order[side].may_be_promoted = !sbp_layout_axes(&out->layout[side], 0);
    return is_whole;
}

static bool scan_illegal_result(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    sbp_scan_op_before(out, m);
    bool is_whole = scan_two_inputs(out, m, m->past, sbp_scan_array_type);
    if ((out->op && strstr(out->op, "dot")) || out->shape.dims != out->other_shape.dims)
        out->inputs_are = SBP_INPUTS_UNRELATED;
    return is_whole;
}

static bool scan_unlike(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    out->inputs_are = SBP_INPUTS_ALIKE;
    const char *at = sbp_scan_after(m->past, "spec=");
    bool is_whole = sbp_scan_spec(&at, out, 0, m->arena);
    do {
        at = sbp_scan_after(at, "spec=");
        is_whole = is_whole && sbp_scan_spec(&at, out, 1, m->arena);
    } while (is_whole && sbp_layout_equal(&out->layout[0], &out->layout[1]));
    sbp_specs_end(out);
    return is_whole;
}

static bool scan_unsharded(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    if (!sbp_scan_array_type(SBP_AFTER(m->past, "type="), out, 0, m->arena))
        sbp_scan_spec(SBP_AFTER(m->past, "spec="), out, 0, m->arena);
    sbp_specs_end(out);
    return sbp_scan_dim(sbp_scan_after(m->past, "and axis="), out) ||
           sbp_scan_dim(sbp_scan_after(m->past, "dimension="), out);
}

/* "'a' and 'b'", or as the entry of a spec. */
static const char *list_axes(const sbp_incident *in, unsigned axes, bool is_code, sbp_arena *arena)
{
    const char *list = "";
    for (int a = 0; a < SBP_MAX_AXES; a++)
        if (sbp_has(axes, a))
            list = sbp_join(arena, list, is_code ? ", " : " and ",
                            sbp_print(arena, is_code ? "\"%s\"" : "'%s'", in->axis_name[a]));
    if (is_code && __builtin_popcount(axes) > 1)
        return sbp_print(arena, "(%s)", list);
    return axes ? list : "None";
}

static unsigned split_axes(const sbp_layout *layout)
{
    return ~sbp_layout_axes(layout, SBP_BROADCAST) & ((1U << layout->axes) - 1);
}

static bool scan_contraction(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    out->op = "dot_general";
    if (sbp_scan_after(sbp_scan_last_frame(m), "einsum"))
        out->advice = &partial_einsum;
    bool is_whole = sbp_scan_spec(SBP_AFTER(m->past, "lhs_contracting_spec="), out, 0, m->arena) &&
                    sbp_scan_spec(SBP_AFTER(m->past, "rhs_contracting_spec="), out, 1, m->arena);
    sbp_specs_end(out);
    unsigned axes = split_axes(&out->layout[0]);
    if (!is_whole || !axes)
        return is_whole;
    out->detail[0] = list_axes(out, axes, false, m->arena);
    out->detail[1] = list_axes(out, axes, true, m->arena);
    return true;
}

/* As for an embedding: the result has the indices' dimensions, and then a row's. */
static bool scan_gather(sbp_incident *out, const sbp_message *m)
{
    sbp_specs_begin(out, m);
    out->op = "gather";
    bool is_whole = sbp_scan_array_type(SBP_AFTER(m->past, "operand="), out, 0, m->arena) &&
                    sbp_scan_array_type(SBP_AFTER(m->past, "indices="), out, 1, m->arena);
    sbp_specs_end(out);
    const char *leading = "";
    for (int d = 0; is_whole && d < out->other_shape.dims - 1; d++)
        leading = sbp_join(m->arena, leading, ", ",
                           list_axes(out, sbp_layout_axes(&out->layout[1], d), true, m->arena));
    unsigned axes = is_whole ? sbp_layout_axes(&out->layout[0], 0) : 0;
    out->advice = axes ? &partial_gather : &unclear_gather;
    out->detail[0] = axes ? list_axes(out, axes, false, m->arena) : NULL;
    out->detail[2] = leading;
    if (axes && out->shape.dims > 1 && out->other_shape.dims > 1 &&
        !(axes & split_axes(&out->layout[1])))
        out->detail[1] = sbp_join(m->arena, leading, ", ", list_axes(out, axes, true, m->arena));
    return is_whole;
}

static bool scan_map_argument(sbp_incident *out, const sbp_message *m)
{
    out->detail[0] = sbp_respell_spec(m->past, NULL, 0, NULL, m->arena);
    out->detail[1] =
        sbp_respell_spec(sbp_scan_after(m->past, "of the input:"), NULL, 0, NULL, m->arena);
    return out->detail[1] != NULL;
}

/* Explicit sharding's messages name axes without their sizes. */
static void read_mesh(sbp_log_reader *r, const char *at)
{
    snprintf(r->last_mesh, sizeof r->last_mesh, "%.*s", (int)sizeof r->last_mesh - 1,
             at + strlen("Mesh("));
}

const sbp_phrase sbp_jax_phrases[] = {
    {.words = "Mesh('", .read = read_mesh},
    SBP_MESSAGE("implies that array axis", SBP_INCIDENT_UNEVEN, scan_uneven),
    SBP_MESSAGE("implies that the global size of its dimension", SBP_INCIDENT_UNEVEN, scan_uneven),
    SBP_MESSAGE("was given argument arrays with axis sizes", SBP_INCIDENT_UNEVEN, scan_shard_map),
    SBP_MESSAGE("implies that the size of its dimension", SBP_INCIDENT_UNEVEN, scan_uneven),
    {.words = "The mesh given has shape", .read = sbp_log_read_sequel},
    SBP_MESSAGE("This reshape is not supported", SBP_INCIDENT_RESHAPE, scan_reshape),
    SBP_MESSAGE("Splitting on more than 1 axis is not supported", SBP_INCIDENT_RESHAPE,
                scan_reshape),
    SBP_MESSAGE("Merging on more than 1 axis is not supported", SBP_INCIDENT_RESHAPE, scan_reshape),
    SBP_MESSAGE("got incompatible shardings for broadcasting", SBP_INCIDENT_DISAGREE,
                scan_broadcast),
    SBP_MESSAGE("operation with inputs:", SBP_INCIDENT_DISAGREE, scan_illegal_result),
    SBP_MESSAGE("All operands should have the same sharding", SBP_INCIDENT_DISAGREE, scan_unlike),
    SBP_MESSAGE("be unsharded over the", SBP_INCIDENT_NEEDS_WHOLE, scan_unsharded),
    SBP_ADVISED("Contracting dimensions are sharded", partial_product, scan_contraction),
    SBP_ADVISED("PartitionSpec for the gather indexing", unclear_gather, scan_gather),
    SBP_ADVISED("PartitionSpec for the scatter update", unclear_scatter, NULL),
    SBP_ADVISED("in_specs passed to shard_map:", map_argument, scan_map_argument),
    SBP_ADVISED("Received incompatible devices for", two_meshes, NULL),
    SBP_ADVISED("Mesh for all inputs should be equal", two_meshes, NULL),
    SBP_ADVISED("does not match the sharding on the respective arg", jit_argument, NULL),
    {0}};
