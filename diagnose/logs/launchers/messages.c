/* The divisibility checks of the frameworks that take a degree for each kind of parallelism. */
#include <string.h>

#include "diagnose/logs/launchers/sentences.h"
#include "diagnose/logs/reader.h"

enum { MOST_FRAMES = 4 };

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
        const char *at = sbp_scan_before(m, *name);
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
    bool needs_exception = is_bare || divided.quantity < 0;
    if (strstr(divisor.letters, "virtual") || (needs_exception && !m->is_raised) ||
        (!is_bare && divisor.degree < 0))
        return false;
    if (is_bare && divided.quantity < 0 && !name_by_frames(m, &divided, &divisor))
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

/* Both numbers may come last: "(got heads: 20, shards: 8)", or "(10 % (4 * 2) != 0)". */
static bool scan_divisible(sbp_incident *out, const sbp_message *m)
{
    sbp_clause divided = sbp_subject_of(m);
    sbp_clause divisor = object_of(m);
    const char *got = divided.last ? NULL : strstr(m->past, "got ");
    sbp_clause both = got ? sbp_clause_from(got, ")", m->arena) : (sbp_clause){0};
    if (both.first != both.last && both.quantity == divided.quantity) {
        divided.last = both.first;
        divisor.first = divisor.total = both.last;
    } else if (!divided.last && divisor.first && strstr(m->past, " % ")) {
        divided.last = divisor.first;
        divisor.first = divisor.total /= divided.last;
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
    const char *start = sbp_scan_before(m, "assert ");
    const char *end = start ? start + strcspn(start, "\n") : NULL;
    const char *sign = start ? memchr(start, '%', (size_t)(end - start)) : NULL;
    if (sbp_scan_word(SBP_AT(start), "dp_shard >= 1\n")) /* torchtitan has no devices left for it */
        return read_sentence(out, m, (sbp_clause){.letters = "", .quantity = SBP_QUANTITY_DEVICES},
                             (sbp_clause){.letters = "", .degree = SBP_DEGREE_MODEL});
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

// clang-format off
#define CHECK(text, scanner) \
    {.words = (text), .kind = SBP_INCIDENT_INDIVISIBLE, .scan = (scanner), .is_common = true, \
     .is_prose = true}
// clang-format on

const sbp_phrase sbp_launcher_phrases[] = {CHECK("divisible by", scan_divisible),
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
                                           {0}};
