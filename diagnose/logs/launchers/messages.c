/* The divisibility checks of Megatron, DeepSpeed, vLLM and torchtitan. They are many, and each is
 * worded anew, so they are read as a sentence: a quantity, "divisible by", and a degree. */
#include <ctype.h>
#include <string.h>

#include "diagnose/logs/reader.h"

enum { LONGEST_CLAUSE = 160 };

/* Words are matched in lower case and without anything between them. The first row wins. */
typedef struct {
    const char *word;
    int meaning;
} keyword;

static const keyword quantities[] = {{"kvhead", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"kvattention", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"keyvalue", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"numkv", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"querygroups", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"head", SBP_QUANTITY_HEADS},
                                     {"vocab", SBP_QUANTITY_VOCABULARY},
                                     {"ffnhidden", SBP_QUANTITY_FEED_FORWARD},
                                     {"intermediate", SBP_QUANTITY_FEED_FORWARD},
                                     {"experts", SBP_QUANTITY_EXPERTS},
                                     {"layers", SBP_QUANTITY_LAYERS},
                                     {"seqlen", SBP_QUANTITY_SEQUENCE},
                                     {"sequencelen", SBP_QUANTITY_SEQUENCE},
                                     {"batchsize", SBP_QUANTITY_BATCH},
                                     {"worldsize", SBP_QUANTITY_DEVICES},
                                     {0}};

static const keyword degrees[] = {{"totalmodelsize", SBP_DEGREE_MODEL},
                                  {"tensormodelpipeline", SBP_DEGREE_MODEL},
                                  {"dataparallel", SBP_DEGREE_DATA},
                                  {"expertmodelparallel", SBP_DEGREE_EXPERT},
                                  {"expertparallel", SBP_DEGREE_EXPERT},
                                  {"epsize", SBP_DEGREE_EXPERT},
                                  {"tensormodelparallel", SBP_DEGREE_TENSOR},
                                  {"contextparallel", SBP_DEGREE_SEQUENCE},
                                  {"sequenceparallel", SBP_DEGREE_SEQUENCE},
                                  {"spsize", SBP_DEGREE_SEQUENCE},
                                  {"pipeline", SBP_DEGREE_PIPELINE},
                                  {"ppsize", SBP_DEGREE_PIPELINE},
                                  {"tensorparallel", SBP_DEGREE_TENSOR},
                                  {"modelparallel", SBP_DEGREE_TENSOR},
                                  {"tpsize", SBP_DEGREE_TENSOR},
                                  {"mpsize", SBP_DEGREE_TENSOR},
                                  {"tpdegree", SBP_DEGREE_TENSOR},
                                  {"worldsize", SBP_DEGREE_TENSOR},
                                  {"numberofgpus", SBP_DEGREE_TENSOR},
                                  {0}};

/* A framework is known by its folder in the last frame that has one, or else by its words. */
static const struct {
    const sbp_log_dialect *dialect;
    const char *folder, *words[5];
} frameworks[] = {
    {&sbp_torchtitan_log, "torchtitan/", {"degree"}},
    {&sbp_megatron_log,
     "megatron/",
     {"modelparallel", "dataparallel", "contextparallel", "totalmodel"}},
    {&sbp_deepspeed_log, "deepspeed/", {"mpsize", "spsize", "sequenceparallel", "expertparallel"}},
    {&sbp_vllm_log, "vllm/", {"tensorparallel", "tpsize", "epsize", "pipelineparallel"}}};

static const char *letters_of(const char *start, const char *end, sbp_arena *arena)
{
    char *letters = sbp_alloc(arena, (size_t)(end - start) + 1, 1);
    size_t count = 0;
    for (const char *c = start; c < end; c++)
        if (isalpha((unsigned char)*c))
            letters[count++] = (char)tolower((unsigned char)*c);
    return letters;
}

static int meaning_of(const keyword *words, const char *letters)
{
    for (; words->word; words++)
        if (strstr(letters, words->word))
            return words->meaning;
    return -1;
}

typedef struct {
    const char *letters;
    int64_t first, last, product; /* of its numbers; 0 without any */
} clause;

static clause clause_of(const char *start, const char *end, sbp_arena *arena)
{
    clause c = {.letters = letters_of(start, end, arena)};
    for (const char *at = start; at < end; at++) {
        int64_t number = 0;
        bool starts_number =
            isdigit((unsigned char)*at) &&
            (at == start || !sbp_is_identifier_part(at[-1]) || islower((unsigned char)at[-1]));
        if (!starts_number || !sbp_scan_size(&at, &number) || !number || number > INT32_MAX)
            continue;
        c.first = c.first ? c.first : number;
        c.last = number;
        c.product = sbp_min(sbp_max(1, c.product) * number, INT32_MAX);
    }
    return c;
}

/* From the error's name, or the end of the line's prefix, to the phrase. */
static clause subject_of(const sbp_message *m)
{
    const char *text = sbp_print(m->arena, "%.*s", (int)(m->phrase - m->text), m->text);
    const char *last_line =
        sbp_scan_back(m->before, m->before + sbp_max(0, (int64_t)strlen(m->before) - 1), "\n");
    if (!strstr(text, "rror") && sbp_scan_after(last_line, "Error:"))
        text = sbp_print(m->arena, "%s%s", last_line, text);
    const char *end = text + strlen(text);
    const char *start = end - sbp_min(end - text, LONGEST_CLAUSE);
    for (const char *const *label = SBP_WORDS("rror:", "rror,", "xception:", "]", "assert ");
         *label; label++) {
        const char *after = sbp_scan_back(start, end, *label);
        start = after ? after : start;
    }
    return clause_of(start, end, m->arena);
}

/* From the phrase to the end of its sentence. */
static clause object_of(const sbp_message *m)
{
    const char *end = m->past;
    while (*end && end - m->past < LONGEST_CLAUSE && !strchr(",;![\"", *end) &&
           !(*end == '.' && !islower((unsigned char)end[1])))
        end++;
    return clause_of(m->past, end, m->arena);
}

static const sbp_log_dialect *find_framework(const sbp_message *m, const char *letters)
{
    const sbp_log_dialect *found = NULL;
    const char *latest = NULL;
    for (int f = 0; f < SBP_COUNT(frameworks); f++) {
        const char *at =
            sbp_scan_back(m->before, m->before + strlen(m->before), frameworks[f].folder);
        if (at && (!latest || at > latest)) {
            latest = at;
            found = frameworks[f].dialect;
        }
    }
    for (int f = 0; f < SBP_COUNT(frameworks) && !found; f++)
        for (const char *const *word = frameworks[f].words; *word && !found; word++)
            if (strstr(letters, *word))
                found = frameworks[f].dialect;
    return found ? found : &sbp_megatron_log;
}

/* For "12 is not divisible by 8": what the code in the last frames divides. */
static sbp_logged_quantity quantity_in_frames(const sbp_message *m)
{
    const char *end = m->before + strlen(m->before);
    const char *frame = end;
    for (int back = 0; back < 4 && (frame = sbp_scan_back(m->before, frame, "File \"")); back++) {
        const char *code = strstr(frame, ", in ");
        int meaning =
            code && code < end ? meaning_of(quantities, letters_of(code, end, m->arena)) : -1;
        if (meaning > 0 && meaning <= SBP_QUANTITY_FEED_FORWARD && meaning != SBP_QUANTITY_LAYERS)
            return meaning;
        end = frame -= strlen("File\"") + 1;
        if (frame < m->before)
            break;
    }
    return SBP_QUANTITY_UNNAMED;
}

static bool is_warning(const sbp_message *m)
{
    for (const char *const *word = SBP_WORDS("WARN", "arning", "INFO"); *word; word++)
        if (sbp_scan_back(m->text, m->phrase, *word) && !sbp_scan_back(m->text, m->phrase, "Error"))
            return true;
    return false;
}

static bool read_sentence(sbp_incident *out, const sbp_message *m, clause divided, clause divisor)
{
    int quantity = meaning_of(quantities, divided.letters);
    int degree = meaning_of(degrees, divisor.letters);
    bool is_bare = divided.last && divisor.first && degree < 0 &&
                   (strcmp(divided.letters, "isnot") == 0 || quantity == SBP_QUANTITY_DEVICES);
    bool is_raised = sbp_scan_back(m->text, m->phrase, "Error") != NULL;
    if (is_warning(m) || strstr(divisor.letters, "virtual") ||
        (is_bare ? !is_raised : degree < 0 || (quantity < 0 && !is_raised)))
        return false;
    if (is_bare && quantity < 0)
        quantity = (int)quantity_in_frames(m);
    if (quantity == SBP_QUANTITY_DEVICES && degree <= SBP_DEGREE_TENSOR)
        degree = SBP_DEGREE_MODEL;
    out->dialect = find_framework(m, divisor.letters);
    out->quantity = (sbp_logged_quantity)sbp_max(quantity, SBP_QUANTITY_UNNAMED);
    out->degree = (sbp_logged_degree)sbp_max(degree, SBP_DEGREE_TENSOR);
    out->size = divided.last;
    bool is_product = quantity == SBP_QUANTITY_BATCH || quantity == SBP_QUANTITY_SEQUENCE;
    out->ways = is_product ? divisor.product : divisor.first;
    if (out->size && out->ways)
        return out->size % out->ways != 0;
    return !out->size && out->quantity;
}

static bool scan_divisible(sbp_incident *out, const sbp_message *m)
{
    return read_sentence(out, m, subject_of(m), object_of(m));
}

static bool scan_divides(sbp_incident *out, const sbp_message *m)
{
    clause divisor = subject_of(m);
    clause divided = object_of(m);
    divisor.first = divisor.last;
    divided.last = divided.first;
    return read_sentence(out, m, divided, divisor);
}

/* A source line without a message: "assert self.total_num_kv_heads % tp_size == 0". */
static bool scan_assertion(sbp_incident *out, const sbp_message *m)
{
    const clause divisor = {.letters = "tpsize"};
    return !sbp_scan_word(SBP_AT(m->past), ",") && sbp_scan_back(m->text, m->phrase, "assert") &&
           read_sentence(out, m, subject_of(m), divisor);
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
    out->detail[1] = sbp_print(m->arena, "%lld", (long long)product);
    return true;
}

// clang-format off
#define CHECK(text, scanner) \
    {.words = (text), .kind = SBP_INCIDENT_INDIVISIBLE, .scan = (scanner), .is_common = true}
// clang-format on

const sbp_phrase sbp_launcher_phrases[] = {CHECK("divisible by", scan_divisible),
                                           CHECK("multiple of", scan_divisible),
                                           CHECK("multiple or divisor of", scan_divisible),
                                           CHECK("must divide", scan_divides),
                                           CHECK("must evenly divide", scan_divides),
                                           CHECK("does not divide", scan_divides),
                                           CHECK("% tp_size == 0", scan_assertion),
                                           {.words = "train_batch_size is not equal to",
                                            .advice = &batch_product,
                                            .scan = scan_batch_product},
                                           {0}};
