/* XLA's warning of an involuntary full rematerialization.
 *
 * Its shardings name mesh axes, or list the devices tile by tile: "{devices=[2,4]<=[4,2]T(1,0)}".
 * Along a tile dimension the device's number then moves in runs of one stride, and each such stride
 * is that of a mesh axis. So two lists give the coarsest mesh on which both are layouts. */
#include <string.h>

#include "diagnose/logs/jax/specs.h"
#include "diagnose/logs/reader.h"

enum { MOST_LISTED = 1 << 14 };

typedef struct {
    int64_t stride, size;
    int dim;
} device_run;

typedef struct {
    sbp_shape tiles;
    int dims;             /* of the tensor; a further one is its copies */
    sbp_shape iota, turn; /* the devices in order, with their dimensions permuted; or */
    SBP_LIST(int) listed;
    device_run run[SBP_MAX_AXES]; /* of each dimension, the inner first */
    int runs;
} tiling;

static int64_t device_at(const tiling *t, int64_t index)
{
    if (t->listed.count)
        return t->listed.at[index];
    int64_t device = 0;
    for (int d = t->iota.dims - 1; d >= 0; d--) {
        int64_t own = t->turn.extent[d];
        int64_t stride = 1;
        for (int64_t later = own + 1; later < t->iota.dims; later++)
            stride *= t->iota.extent[later];
        device += index % t->iota.extent[own] * stride;
        index /= t->iota.extent[own];
    }
    return device;
}

static bool scan_devices(const char **at, tiling *t, sbp_arena *arena)
{
    int64_t devices = sbp_shape_elements(&t->tiles);
    if (!sbp_scan_word(at, "<=")) {
        for (int device = 0; t->listed.count < MOST_LISTED && sbp_scan_integer(at, &device);
             sbp_scan_word(at, ","))
            *SBP_PUSH(arena, t->listed) = device;
        return t->listed.count == devices;
    }
    if (!sbp_scan_shape(at, &t->iota) || sbp_shape_elements(&t->iota) != devices)
        return false;
    bool is_turned = sbp_scan_word(at, "T(");
    unsigned seen = 0;
    for (int d = 0; d < t->iota.dims; d++, sbp_scan_word(at, ",")) {
        int own = d;
        if ((is_turned && !sbp_scan_integer(at, &own)) || own < 0 || own >= t->iota.dims)
            return false;
        t->turn.extent[d] = own;
        seen |= 1U << own;
    }
    return seen == (1U << t->iota.dims) - 1;
}

static bool find_runs(tiling *t)
{
    int64_t step = 1; /* in the list */
    for (int d = t->tiles.dims - 1; d >= 0; d--)
        for (int64_t left = t->tiles.extent[d]; left > 1;) {
            int64_t stride = device_at(t, step) - device_at(t, 0);
            int64_t size = 2;
            while (size < left && device_at(t, size * step) == device_at(t, 0) + size * stride)
                size++;
            if (stride < 1 || left % size || t->runs == SBP_MAX_AXES)
                return false;
            t->run[t->runs++] = (device_run){stride, size, d < t->dims ? d : SBP_BROADCAST};
            step *= size;
            left /= size;
        }
    return true;
}

/* Returns whether the tiles are known; `runs` is 0 if their devices make no mesh. */
static bool scan_tiling(const char *at, tiling *t, sbp_arena *arena)
{
    if (!sbp_scan_word(&at, "{devices=") || !sbp_scan_shape(&at, &t->tiles) ||
        sbp_shape_elements(&t->tiles) > SBP_MAX_DEVICES)
        return false;
    bool has_devices = scan_devices(&at, t, arena);
    const char *end = strchr(at, '}');
    if (!end)
        return false;
    const char *copies = sbp_scan_back(at, end, "last_tile_dim");
    t->dims = (int)sbp_max(0, t->tiles.dims - (copies != NULL));
    if (!has_devices || !find_runs(t))
        t->runs = 0;
    return true;
}

/* Cuts the devices' numbers at every stride of both, the largest first. */
static bool find_mesh(sbp_mesh *mesh, int64_t strides[SBP_MAX_AXES], const tiling t[2])
{
    int64_t above = sbp_shape_elements(&t[0].tiles);
    *mesh = (sbp_mesh){0};
    while (above > 1) {
        int64_t stride = 1;
        for (int side = 0; side < 2; side++)
            for (const device_run *run = t[side].run; run < t[side].run + t[side].runs; run++)
                if (run->stride < above)
                    stride = sbp_max(stride, run->stride);
        if (above % stride || mesh->axes == SBP_MAX_AXES)
            return false;
        strides[mesh->axes] = stride;
        mesh->size[mesh->axes++] = (int)(above / stride);
        above = stride;
    }
    return t[0].runs && t[1].runs && sbp_shape_elements(&t[1].tiles) == sbp_mesh_devices(mesh);
}

static void lay_out(sbp_incident *out, const tiling t[2])
{
    int64_t strides[SBP_MAX_AXES];
    sbp_mesh mesh;
    if (!find_mesh(&mesh, strides, t))
        return;
    out->mesh = mesh;
    for (int side = 0; side < 2; side++) {
        int depth[SBP_MAX_DIMS] = {0};
        out->layout[side] = sbp_layout_uniform(&mesh, SBP_BROADCAST);
        out->order[side] = (sbp_spec_order){.dims = t[side].dims};
        for (const device_run *run = t[side].run + t[side].runs; run-- > t[side].run;)
            for (int a = 0; a < mesh.axes && sbp_is_split(run->dim); a++)
                if (strides[a] >= run->stride && strides[a] < run->stride * run->size) {
                    out->layout[side].on[a] = run->dim;
                    out->order[side].depth[a] = depth[run->dim]++;
                }
    }
}

/* Gives how many ways the source splits each dimension, or no dimensions if that is unknown. */
static sbp_shape scan_shardings(sbp_incident *out, const sbp_message *m, const char *from)
{
    const char *to = sbp_scan_after(from, "} to");
    tiling t[2] = {0};
    sbp_shape ways = {0};
    sbp_specs_begin(out, m);
    if (sbp_scan_word(SBP_AT(from), "{mesh[")) {
        bool has_source = sbp_scan_spec(SBP_AFTER(from, "],"), out, 0, m->arena);
        if (sbp_scan_word(&to, "{mesh["))
            sbp_scan_spec(SBP_AFTER(to, "],"), out, 1, m->arena);
        sbp_specs_end(out);
        for (; has_source && out->mesh.axes && ways.dims < out->order[0].dims; ways.dims++)
            ways.extent[ways.dims] =
                sbp_group_size(&out->mesh, sbp_layout_axes(&out->layout[0], ways.dims));
        return ways;
    }
    out->mesh = (sbp_mesh){0};
    memset((void *)out->axis_name, 0, sizeof out->axis_name);
    if (!scan_tiling(from, &t[0], m->arena))
        return ways;
    if (scan_tiling(to, &t[1], m->arena))
        lay_out(out, t);
    ways = t[0].tiles;
    ways.dims = t[0].dims;
    return ways;
}

/* The operation's shape is that of a shard of the source. */
static bool scan_rematerialization(sbp_incident *out, const sbp_message *m)
{
    sbp_shape ways = scan_shardings(out, m, sbp_scan_after(m->past, "from sharding"));
    const char *op = sbp_scan_after(m->past, "HLO operation");
    const char *at = sbp_scan_after(op, "=");
    sbp_shape whole;
    if (sbp_scan_after(op, "%"))
        sbp_scan_identifier(SBP_AFTER(op, "%"), &out->op, m->arena);
    const char *named = sbp_scan_after(op, "op_name=\"");
    if (named && strchr(named, '"')) {
        char *name =
            sbp_print(m->arena, "%.*s", (int)sbp_min(strchr(named, '"') - named, 200), named);
        sbp_make_printable(name);
        out->op = name;
    }
    if (sbp_scan_dtype(&at, &out->dtype) && sbp_scan_shape(&at, &whole) &&
        whole.dims == ways.dims) {
        int64_t size = sbp_shape_elements(&whole);
        if (size <= SBP_MAX_ELEMENTS / sbp_shape_elements(&ways)) {
            for (int d = 0; d < whole.dims; d++)
                whole.extent[d] *= ways.extent[d];
            out->shape = whole;
            out->size = size;
            out->ways = sbp_shape_elements(&ways);
        }
    }
    return sbp_scan_after(m->past, "last resort") || sbp_scan_after(m->past, "You probably want");
}

const sbp_phrase sbp_xla_phrases[] = {{.words = "Involuntary full rematerialization",
                                       .kind = SBP_INCIDENT_REMATERIALIZED,
                                       .scan = scan_rematerialization},
                                      {0}};
