#include "diagnose/logs/launchers/sentences.h"

#include <ctype.h>
#include <string.h>

enum { LONGEST_CLAUSE = 160 };

/* The first row wins. */
typedef struct {
    const char *word;
    int meaning;
} keyword;

static const keyword quantities[] = {{"kvhead", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"kvattention", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"keyvalue", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"numkv", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"querygroups", SBP_QUANTITY_KEY_VALUE_HEADS},
                                     {"headdim", SBP_QUANTITY_UNNAMED},
                                     {"headsize", SBP_QUANTITY_UNNAMED},
                                     {"perattentionhead", SBP_QUANTITY_UNNAMED},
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
                                  {"numshard", SBP_DEGREE_TENSOR},
                                  {"worldsize", SBP_DEGREE_TENSOR},
                                  {"numberofgpus", SBP_DEGREE_TENSOR},
                                  {0}};

static const struct {
    const sbp_log_dialect *dialect;
    const char *folder, *words[5];
    bool is_outer; /* it calls into another's code, and keeps its own flags */
} launchers[] = {
    {&sbp_sglang_log, "sglang/", {0}, true},
    {&sbp_tgi_log, "text_generation_server/", {"numshard"}, true},
    {&sbp_autotp_log, "deepspeed/runtime/tensor_parallel/", {"autotp"}, true},
    {&sbp_torchtitan_log, "torchtitan/", {"degree"}, false},
    {&sbp_megatron_log,
     "megatron/",
     {"modelparallel", "dataparallel", "contextparallel", "totalmodel"},
     false},
    {&sbp_deepspeed_log,
     "deepspeed/",
     {"mpsize", "spsize", "sequenceparallel", "expertparallel"},
     false},
    {&sbp_vllm_log, "vllm/", {"tensorparallel", "tpsize", "epsize", "pipelineparallel"}, false}};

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

static bool separates_thousands(const char *comma)
{
    return *comma == ',' && isdigit((unsigned char)comma[-1]) &&
           strspn(comma + 1, "0123456789") == 3;
}

/* 0 if it is too large. */
static int64_t take_number(const char **at)
{
    int64_t number = 0;
    for (; isdigit((unsigned char)**at) || separates_thousands(*at); ++*at)
        if (**at != ',')
            number = sbp_min(number * 10 + (**at - '0'), INT32_MAX);
    return number < INT32_MAX ? number : 0;
}

sbp_clause sbp_clause_of(const char *start, const char *end, sbp_arena *arena)
{
    sbp_clause c = {.letters = letters_of(start, end, arena)};
    c.quantity = meaning_of(quantities, c.letters);
    c.degree = meaning_of(degrees, c.letters);
    bool is_sum = memchr(start, '+', (size_t)(end - start)) != NULL;
    for (const char *at = start; at < end; at++) {
        bool starts_number =
            isdigit((unsigned char)*at) &&
            (at == start || !sbp_is_identifier_part(at[-1]) || islower((unsigned char)at[-1]));
        int64_t number = starts_number ? take_number(&at) : 0;
        if (!number)
            continue;
        c.first = c.first ? c.first : number;
        c.last = number;
        c.total = sbp_min(is_sum ? c.total + number : sbp_max(1, c.total) * number, INT32_MAX);
    }
    return c;
}

sbp_clause sbp_subject_of(const sbp_message *m)
{
    const char *text = sbp_print(m->arena, "%.*s", (int)(m->phrase - m->text), m->text);
    const char *wrapped = m->before + sbp_max(0, (int64_t)strlen(m->before) - LONGEST_CLAUSE);
    if (m->is_raised && !strstr(text, "rror") && strstr(wrapped, "rror:"))
        text = sbp_print(m->arena, "%s%s", wrapped, text);
    const char *end = text + strlen(text);
    const char *start = end - sbp_min(end - text, LONGEST_CLAUSE);
    for (const char *const *label = SBP_WORDS("rror:", "rror,", "xception:", "]", "assert ");
         *label; label++) {
        const char *after = sbp_scan_back(start, end, *label);
        start = after ? after : start;
    }
    return sbp_clause_of(start, end, m->arena);
}

/* To one of `stops`, or the end of the sentence. */
sbp_clause sbp_clause_from(const char *start, const char *stops, sbp_arena *arena)
{
    const char *end = start;
    while (*end && end - start < LONGEST_CLAUSE &&
           (!strchr(stops, *end) || (end > start && separates_thousands(end))) &&
           !(*end == '.' && !islower((unsigned char)end[1])))
        end++;
    return sbp_clause_of(start, end, arena);
}

const sbp_log_dialect *sbp_find_launcher(const sbp_message *m, const char *letters)
{
    const sbp_log_dialect *by_frame = NULL;
    const sbp_log_dialect *by_words = NULL;
    const char *latest = NULL;
    for (int f = 0; f < SBP_COUNT(launchers); f++) {
        const char *at = sbp_scan_before(m, launchers[f].folder);
        bool has_words = sbp_has_any(letters, launchers[f].words);
        if (launchers[f].is_outer && (at || has_words))
            return launchers[f].dialect;
        if (at && (!latest || at > latest)) {
            latest = at;
            by_frame = launchers[f].dialect;
        }
        if (has_words && !by_words)
            by_words = launchers[f].dialect;
    }
    return by_frame ? by_frame : by_words;
}
