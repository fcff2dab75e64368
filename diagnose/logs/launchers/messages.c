/* The divisibility checks of the frameworks that take a degree for each kind of parallelism. */
#include <string.h>

#include "diagnose/logs/launchers/sentences.h"
#include "diagnose/logs/reader.h"

enum { MOST_FRAMES = 4 };

static const char *last_in(const char *text, const char *label)
{
    return sbp_scan_back(text, text + strlen(text), label);
}

/* What the code in the last frames is about. */
static int quantity_in_frames(const sbp_message *m)
{
    const char *end = m->before + strlen(m->before);
    for (int back = 0; back < MOST_FRAMES; back++) {
        const char *code = sbp_scan_back(m->before, end, ", in ");
        int quantity = code && code < end ? sbp_clause_of(code, end, m->arena).quantity : -1;
        if (quantity >= 0 && quantity <= SBP_QUANTITY_FEED_FORWARD &&
            quantity != SBP_QUANTITY_LAYERS)
            return quantity;
        const char *frame = sbp_scan_back(m->before, end, "File");
        if (!frame)
            break;
        end = frame - strlen("File");
    }
    return SBP_QUANTITY_UNNAMED;
}

/* "12 is not divisible by 8" is named by the call that divides. False if that is no check of
 * parallelism. */
static bool name_by_frames(const sbp_message *m, sbp_clause *divided, sbp_clause *divisor)
{
    const char *call = NULL;
    for (const char *const *name = SBP_WORDS("ensure_divisibility(", "divide("); *name; name++) {
        const char *at = last_in(m->before, *name);
        const char *comma = at ? at + strcspn(at, ",\n") : "";
        call = at ? at : call;
        if (*comma != ',')
            continue;
        sbp_clause by = sbp_clause_from(comma + 1, ")\n", m->arena);
        if (by.degree < 0 && by.quantity >= 0)
            return false;
        if (divisor->degree < 0)
            divisor->degree = by.degree;
        if (divided->quantity < 0)
            divided->quantity = sbp_clause_of(at, comma, m->arena).quantity;
    }
    if (divided->quantity < 0)
        divided->quantity = quantity_in_frames(m);
    return call || sbp_find_launcher(m, "") || !sbp_scan_last_frame(m);
}

static bool read_sentence(sbp_incident *out, const sbp_message *m, sbp_clause divided,
                          sbp_clause divisor)
{
    bool is_bare =
        divided.last && divisor.first && divisor.degree < 0 &&
        (strcmp(divided.letters, "isnot") == 0 || divided.quantity == SBP_QUANTITY_DEVICES);
    if (strstr(divisor.letters, "virtual") ||
        (is_bare ? !m->is_raised || (divided.quantity < 0 && !name_by_frames(m, &divided, &divisor))
                 : divisor.degree < 0 || (divided.quantity < 0 && !m->is_raised)))
        return false;
    out->quantity = (sbp_logged_quantity)sbp_max(divided.quantity, SBP_QUANTITY_UNNAMED);
    out->degree = (sbp_logged_degree)sbp_max(divisor.degree, SBP_DEGREE_TENSOR);
    bool is_world = out->quantity == SBP_QUANTITY_DEVICES;
    if (is_world && out->degree != SBP_DEGREE_EXPERT && out->degree != SBP_DEGREE_DATA)
        out->degree = SBP_DEGREE_MODEL;
    if (out->quantity == SBP_QUANTITY_BATCH && divisor.quantity == SBP_QUANTITY_DEVICES)
        out->degree = SBP_DEGREE_DATA;
    out->dialect = sbp_find_launcher(m, out->degree == SBP_DEGREE_MODEL ? "" : divisor.letters);
    if (!out->dialect) /* the two wordings that are Megatron's */
        out->dialect = out->degree == SBP_DEGREE_MODEL || (is_bare && !sbp_scan_last_frame(m))
                           ? &sbp_megatron_log
                           : &sbp_flagless_log;
    out->size = divided.last;
    bool is_total =
        is_world || out->quantity == SBP_QUANTITY_BATCH || out->quantity == SBP_QUANTITY_SEQUENCE;
    out->ways = is_total ? divisor.total : divisor.first;
    if (out->size && out->ways)
        return out->size % out->ways != 0;
    return !out->size && out->quantity;
}

static sbp_clause object_of(const sbp_message *m)
{
    return sbp_clause_from(m->past, ",;![\"", m->arena);
}

/* Both numbers may come last: "(got heads: 20, shards: 8)". */
static bool scan_divisible(sbp_incident *out, const sbp_message *m)
{
    sbp_clause divided = sbp_subject_of(m);
    sbp_clause divisor = object_of(m);
    const char *got = divided.last ? NULL : strstr(m->past, "got ");
    sbp_clause both = got ? sbp_clause_from(got, ")", m->arena) : (sbp_clause){0};
    if (both.first != both.last && both.quantity == divided.quantity) {
        divided.last = both.first;
        divisor.first = divisor.total = both.last;
    }
    return read_sentence(out, m, divided, divisor);
}

static bool scan_divides(sbp_incident *out, const sbp_message *m)
{
    sbp_clause divisor = sbp_subject_of(m);
    sbp_clause divided = object_of(m);
    divisor.first = divisor.last;
    divided.last = divided.first;
    return read_sentence(out, m, divided, divisor);
}

/* Without a message, the source line tells: "assert self.total_num_kv_heads % tp_size == 0". */
static bool scan_assertion(sbp_incident *out, const sbp_message *m)
{
    const char *start = last_in(m->before, "assert ");
    const char *end = start ? start + strcspn(start, "\n") : NULL;
    const char *sign = start ? memchr(start, '%', (size_t)(end - start)) : NULL;
    if (!sign || strstr(end, "File \"") || memchr(start, ',', (size_t)(end - start)))
        return false;
    sbp_clause left = sbp_clause_of(start, sign, m->arena);
    sbp_clause right = sbp_clause_of(sign, end, m->arena);
    left.first = left.last = left.total = right.first = right.last = right.total = 0;
    return right.degree < 0 ? read_sentence(out, m, right, left)
                            : read_sentence(out, m, left, right);
}

static void read_assertion(sbp_log_reader *r, const char *at)
{
    const char *rest = at + strlen(r->phrase->words);
    if (!rest[strspn(rest, ": ")])
        sbp_log_read_message(r, at);
}

static const sbp_advice quantized_shard = {
    .cause = "tensor parallelism leaves a device a shard of a quantized weight that does not hold "
             "whole groups, or whole tiles of its kernel",
    .fixes = {{"use a smaller tensor parallel size, down to this", "--tensor-parallel-size 1"}},
    .note =
        "--pipeline-parallel-size spreads the model over the other devices, and splits no weight"};

static bool scan_quantized(sbp_incident *out, const sbp_message *m)
{
    (void)m;
    out->dialect = &sbp_vllm_log;
    return true;
}

static const sbp_advice degrees_product = {
    .cause = "the degrees of parallelism multiply to $0, and the job has $1 devices",
    .fixes = {{"shard the data over the devices that the other degrees leave",
               "--parallelism.data_parallel_shard_degree $2"}}};

/* "dp_replicate(1) * dp_shard(4) * cp(1) * tp(2) * pp(2) != WORLD_SIZE(8)" */
static bool scan_degrees_product(sbp_incident *out, const sbp_message *m)
{
    const char *end = strstr(m->past, "!=");
    int shards = 0;
    int world = 0;
    out->dialect = &sbp_torchtitan_log;
    if (!end || !sbp_scan_integer(SBP_AFTER(m->past, "dp_shard("), &shards) ||
        !sbp_scan_integer(SBP_AFTER(end, "("), &world) || world < 1)
        return false;
    int64_t product = sbp_max(1, sbp_clause_of(m->past, end, m->arena).total);
    int64_t others = sbp_max(1, product / sbp_max(1, shards));
    if (world % others) {
        out->kind = SBP_INCIDENT_INDIVISIBLE;
        out->quantity = SBP_QUANTITY_DEVICES;
        out->degree = SBP_DEGREE_MODEL;
        out->size = world;
        out->ways = others;
    }
    out->detail[0] = sbp_digits(m->arena, product);
    out->detail[1] = sbp_digits(m->arena, world);
    out->detail[2] = sbp_digits(m->arena, world / others);
    return true;
}

static const sbp_advice batch_product = {
    .cause =
        "train_batch_size is $0, and must be the micro-batch times the accumulation steps times "
        "the devices, which is $1",
    .fixes = {
        {"set that in DeepSpeed's config, or leave the key out", "\"train_batch_size\": $1"}}};

static bool scan_batch_product(sbp_incident *out, const sbp_message *m)
{
    const char *at = sbp_scan_after(m->past, "world_size");
    int64_t product = 1;
    out->dialect = &sbp_deepspeed_log;
    if (!sbp_scan_digits(&at, &out->detail[0], m->arena))
        return false;
    for (int factor = 0, value = 0; factor < 3; factor++) {
        if (!sbp_scan_word(&at, factor ? "*" : "!=") || !sbp_scan_integer(&at, &value) || value < 1)
            return false;
        product = sbp_min(product * value, INT32_MAX);
    }
    out->detail[1] = sbp_digits(m->arena, product);
    return true;
}

// clang-format off
#define CHECK(text, scanner) \
    {.words = (text), .kind = SBP_INCIDENT_INDIVISIBLE, .scan = (scanner), .is_common = true, \
     .is_prose = true}
// clang-format on

const sbp_phrase sbp_launcher_phrases[] = {
    CHECK("divisible by", scan_divisible),
    CHECK("multiple of", scan_divisible),
    CHECK("multiple or divisor of", scan_divisible),
    CHECK("must divide", scan_divides),
    CHECK("must evenly divide", scan_divides),
    CHECK("does not divide", scan_divides),
    CHECK("is greater than the number of", scan_divides),
    {.words = "AssertionError",
     .read = read_assertion,
     .kind = SBP_INCIDENT_INDIVISIBLE,
     .scan = scan_assertion,
     .is_common = true},
    SBP_ADVISED("Consider reducing tensor_parallel_size", quantized_shard, scan_quantized),
    SBP_ADVISED("is not aligned with the quantized", quantized_shard, scan_quantized),
    SBP_ADVISED("Invalid parallel dims:", degrees_product, scan_degrees_product),
    SBP_ADVISED("train_batch_size is not equal to", batch_product, scan_batch_product),
    {0}};
