/* JAX's messages about a spec or a mesh that cannot be. */
#include <string.h>

#include "diagnose/logs/jax/specs.h"
#include "diagnose/logs/reader.h"

static const sbp_advice long_spec = {
    .cause =
        "the spec has an entry for each of $0 dimensions, and the array is $1-D. Its entries are "
        "the array's dimensions, and not the mesh's axes",
    .fixes = {{"keep as many entries as the array has dimensions", "spec = P(*spec[:$1])"}},
    .note = "to split one dimension over two axes, give them as one entry: P((\"a\", \"b\"))"};

static const sbp_advice axis_twice = {
    .cause = "a spec names mesh axis '$0' twice, and an axis can split only one dimension",
    .fixes = {{"keep its first use", "spec = $1"}}};

static const sbp_advice no_such_axis = {
    .cause = "a spec names mesh axis '$0', and the mesh has only $1",
    .fixes = {{"use an axis that the mesh has, if one is free", "spec = $2"}},
    .note = "if '$0' is meant, check that the mesh in force is the one that has it"};

static const sbp_advice mesh_size = {
    .cause = "the mesh has $1 devices, and the job has $0",
    .fixes = {{"make the mesh's sizes multiply to $0, as in", "shape = $2"}},
    .note = "on several hosts, call jax.distributed.initialize() first: else JAX sees only one "
            "host's devices"};

static bool scan_spec_length(sbp_incident *out, const sbp_message *m)
{
    if (!sbp_scan_digits(SBP_AT(m->past), &out->detail[0], m->arena))
        sbp_scan_digits(SBP_AFTER(m->past, "which has length"), &out->detail[0], m->arena);
    for (const char *const *label = SBP_WORDS("ndim (", "value of rank", "which has rank"); *label;
         label++)
        if (sbp_scan_digits(SBP_AFTER(m->past, *label), &out->detail[1], m->arena))
            return true;
    return false;
}

static bool scan_axis_twice(sbp_incident *out, const sbp_message *m)
{
    if (!sbp_scan_identifier(SBP_AT(m->past), &out->detail[0], m->arena))
        return false;
    out->detail[1] = sbp_respell_spec(sbp_scan_back(m->text, m->phrase, "but"), out->detail[0], 1,
                                      NULL, m->arena);
    return true;
}

static bool scan_no_such_axis(sbp_incident *out, const sbp_message *m)
{
    const char *spec = sbp_scan_back(m->text, m->phrase, "Resource axis:");
    if (sbp_scan_identifier(&spec, &out->detail[0], m->arena))
        sbp_scan_word(&spec, "of");
    const char *at = sbp_scan_after(m->past, "(");
    const char *names = "";
    const char *unused = NULL;
    for (const char *name = NULL; sbp_scan_identifier(&at, &name, m->arena);
         sbp_scan_word(&at, ",")) {
        const char *quoted = sbp_print(m->arena, "'%s'", name);
        if (!unused && spec && !sbp_scan_back(spec, m->phrase, quoted))
            unused = name;
        names = sbp_join(m->arena, names, ", ", quoted);
    }
    out->detail[1] = *names ? names : "no axes";
    out->detail[2] =
        out->detail[0] ? sbp_respell_spec(spec, out->detail[0], 0, unused, m->arena) : NULL;
    return sbp_scan_word(&at, ")");
}

/* Inner axes keep what they can, and the first takes the rest. */
static bool scan_mesh_size(sbp_incident *out, const sbp_message *m)
{
    int64_t devices = 0;
    sbp_shape shape;
    if (!sbp_scan_size(SBP_AT(sbp_scan_back(m->text, m->phrase, "Number of devices")), &devices) ||
        devices < 1 || !sbp_scan_shape(SBP_AT(m->past), &shape) || !shape.dims)
        return false;
    out->detail[0] = sbp_digits(m->arena, devices);
    out->detail[1] = sbp_digits(m->arena, sbp_shape_elements(&shape));
    for (int d = shape.dims - 1; d > 0; d--) {
        shape.extent[d] = sbp_max(1, sbp_gcd(shape.extent[d], devices));
        devices /= shape.extent[d];
    }
    shape.extent[0] = devices;
    out->detail[2] = shape.dims == 1 ? sbp_print(m->arena, "(%s,)", out->detail[0])
                                     : sbp_print(m->arena, "%s", sbp_shape_text(&shape).text);
    return true;
}

const sbp_phrase sbp_jax_declarations[] = {
    SBP_ADVISED("Length of sharding.spec (", long_spec, scan_spec_length),
    SBP_ADVISED("only valid for values of rank at least", long_spec, scan_spec_length),
    SBP_ADVISED("in_specs entry which is too long", long_spec, scan_spec_length),
    {.words = "which has length", .read = sbp_log_read_sequel},
    {.words = "has duplicate entries for",
     .advice = &axis_twice,
     .scan = scan_axis_twice,
     .is_vague = true},
    SBP_ADVISED("is not found in mesh", no_such_axis, scan_no_such_axis),
    SBP_ADVISED("the product of mesh_shape", mesh_size, scan_mesh_size),
    {0}};
