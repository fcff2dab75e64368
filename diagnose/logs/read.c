/* From a log's lines to its phrases, also where a terminal has wrapped them. */
#include <string.h>

#include "diagnose/logs/lines.h"
#include "diagnose/logs/reader.h"

enum {
    PATIENCE = 20000, /* lines, after which a message is taken to be cut short */
    KEY_BYTES = 4,
    KEY_BITS = 16,
    MOST_RECENT = 1 << 15 /* bytes of lines, after which the older ones go */
};

static const struct {
    const sbp_phrase *phrases;
    const sbp_log_dialect *dialect;
} tables[] = {{sbp_crash_phrases, NULL},
              {sbp_oneflow_phrases, &sbp_oneflow_log},
              {sbp_oneflow_messages, &sbp_oneflow_log},
              {sbp_torch_phrases, &sbp_torch_log},
              {sbp_jax_phrases, &sbp_jax_log},
              {sbp_jax_declarations, &sbp_jax_log},
              {sbp_xla_phrases, &sbp_xla_log},
              {sbp_launcher_phrases, &sbp_flagless_log},
              {sbp_vllm_phrases, &sbp_vllm_log},
              {sbp_torchtitan_phrases, &sbp_torchtitan_log},
              {sbp_deepspeed_phrases, &sbp_deepspeed_log}};

typedef struct {
    const sbp_phrase *phrase;
    const sbp_log_dialect *dialect;
    uint16_t next; /* with the same hash; 0 for none */
} phrase_entry;

/* Phrases are found by a hash of their first bytes. Zeros follow a line, and each phrase also has
 * entries for lines that end within those bytes. */
typedef struct {
    sbp_log_reader r;
    uint16_t first[1 << KEY_BITS];
    SBP_LIST(phrase_entry) entries;
    char *recent;
    size_t length;
    size_t unfinished; /* bytes at the last line's end that start a phrase */
} phrase_finder;

static unsigned hash_at(const char *at)
{
    uint32_t key = 0;
    memcpy(&key, at, sizeof key);
    return key * 0x9e3779b1U >> (32 - KEY_BITS);
}

static void add_phrase(phrase_finder *f, const sbp_phrase *phrase, const sbp_log_dialect *dialect)
{
    for (size_t length = 2; length <= KEY_BYTES; length++) {
        char key[KEY_BYTES] = {0};
        memcpy(key, phrase->words, length);
        uint16_t *first = &f->first[hash_at(key)];
        if (f->entries.at[*first].phrase == phrase)
            continue;
        *SBP_PUSH(f->r.arena, f->entries) = (phrase_entry){phrase, dialect, *first};
        *first = (uint16_t)(f->entries.count - 1);
    }
}

static size_t common_length(const char *words, const char *at)
{
    size_t same = 0;
    while (words[same] && words[same] == at[same])
        same++;
    return same;
}

static void try_phrases(phrase_finder *f, const char *at, unsigned first)
{
    sbp_log_reader *r = &f->r;
    for (unsigned e = first; e; e = f->entries.at[e].next) {
        const sbp_phrase *phrase = f->entries.at[e].phrase;
        size_t same = common_length(phrase->words, at);
        if (!phrase->words[same]) {
            r->phrase = phrase;
            r->dialect = f->entries.at[e].dialect;
            (phrase->read ? phrase->read : sbp_log_read_message)(r, at);
        } else if (!at[same] && !f->unfinished) {
            f->unfinished = same;
        }
    }
}

/* What to put between the last line and `own` to finish a phrase; NULL if nothing does. */
static const char *joint_for(const phrase_finder *f, const char *own)
{
    const char *start = f->recent + f->length - f->unfinished;
    if ((!f->unfinished && !f->r.joins_next) || strlen(own) >= SBP_LOG_LOOK_BACK)
        return NULL;
    for (unsigned e = f->unfinished ? f->first[hash_at(start)] : 0; e; e = f->entries.at[e].next) {
        const char *words = f->entries.at[e].phrase->words;
        if (common_length(words, start) != f->unfinished || !words[f->unfinished])
            continue;
        bool lacks_space = words[f->unfinished] == ' ';
        const char *rest = words + f->unfinished + lacks_space;
        if (strncmp(own, rest, strnlen(rest, 8)) == 0)
            return lacks_space ? " " : "";
    }
    return f->r.joins_next ? "" : NULL;
}

static void append(phrase_finder *f, const char *text)
{
    size_t length = strlen(text);
    memcpy(f->recent + f->length, text, length + 1);
    f->length += length;
}

/* Adds a line to the recent ones, as the end of the last if it finishes that one's phrase. Gives
 * where to read on. */
static const char *take_line(phrase_finder *f, const char *line)
{
    sbp_log_reader *r = &f->r;
    const char *own = line + strspn(line, "> ");
    const char *joint = joint_for(f, own);
    if (f->length > MOST_RECENT) {
        size_t dropped = f->length - SBP_LOG_LOOK_BACK;
        memmove(f->recent, f->recent + dropped, SBP_LOG_LOOK_BACK);
        r->line = f->recent + sbp_max(0, r->line - f->recent - (int64_t)dropped);
        f->length = SBP_LOG_LOOK_BACK;
    }
    append(f, joint ? joint : "\n");
    const char *at = f->recent + f->length;
    if (joint) {
        at -= f->unfinished + strlen(joint);
    } else {
        r->line = at;
        r->serial++;
    }
    append(f, joint ? own : line);
    memset(f->recent + f->length, 0, KEY_BYTES);
    return at;
}

static void read_line(void *context, const char *line, int64_t number)
{
    phrase_finder *f = context;
    sbp_log_reader *r = &f->r;
    int64_t serial = r->serial;
    const char *at = take_line(f, line);
    r->number = number;
    r->has_source = r->joins_next = false;
    f->unfinished = 0;
    for (const char *end = f->recent + f->length; at < end; at++) {
        unsigned first = f->first[hash_at(at)];
        if (first)
            try_phrases(f, at, first);
    }
    r->joins_next &= !r->has_source && r->serial != serial;
    if (r->open.count && !r->has_source)
        sbp_log_read_on(r, line);
    sbp_crash_read_line(r);
    while (r->open.count && number - r->open.at[0]->last_line > PATIENCE)
        sbp_log_close(r, 0);
}

sbp_status sbp_log_read(sbp_incidents *out, sbp_arena *arena, const char *path, sbp_bytes text,
                        sbp_error *err)
{
    phrase_finder *f = SBP_NEW(arena, phrase_finder, 1);
    sbp_log_reader *r = &f->r;
    r->arena = r->tally.arena = r->tally.interned.arena = r->tally.known.arena = arena;
    r->raised_at = r->compared_at = -SBP_LOG_NEAR;
    f->recent = sbp_alloc(arena, MOST_RECENT + SBP_LONGEST_LINE + 2 * KEY_BYTES, 1);
    r->recent = r->line = f->recent;
    *SBP_PUSH(arena, f->entries) = (phrase_entry){0};
    for (int t = 0; t < SBP_COUNT(tables); t++)
        for (const sbp_phrase *phrase = tables[t].phrases; phrase->words; phrase++)
            add_phrase(f, phrase, tables[t].dialect);

    SBP_TRY(sbp_lines_visit(arena, path, text, read_line, f, err));
    while (r->open.count)
        sbp_log_close(r, 0);
    sbp_crash_finish(r);
    *out = sbp_tally_finish(&r->tally);
    for (int i = 0; i < out->count; i++)
        out->at[i].version = r->version;
    return SBP_OK;
}
