#include "runtime/tokenizer/bpe/model.h"

#include "formats/quantity.h"
#include "libsbp/base/random.h"
#include "runtime/tokenizer/bpe/steps.h"

enum { LONGEST_KNOWN_WORD = 64, MOST_KNOWN_WORDS = 1 << 18 };
enum { MARK_BYTES = sizeof SBP_WORD_MARK - 1 };

int32_t sbp_bpe_model_find(const sbp_bpe_model *model, const char *token, size_t size)
{
    const int32_t *id = sbp_map_find(&model->ids, token, size);
    return id ? *id : -1;
}

static sbp_status read_vocabulary(sbp_bpe_model *m, sbp_arena *arena, const sbp_value *vocabulary,
                                  sbp_error *err)
{
    const sbp_member *entry = vocabulary->members.at;
    m->count = vocabulary->members.count;
    int32_t *ids = SBP_NEW(arena, int32_t, m->count);
    for (int i = 0; i < m->count; i++) {
        int64_t id = 0;
        if (!sbp_integer_parse(&id, entry[i].value->text) || id < 0 || id >= SBP_MOST_BPE_IDS)
            return SBP_BAD_INPUT(err, "its token \"%.40s\" has no id from 0 to %d", entry[i].key,
                                 SBP_MOST_BPE_IDS - 1);
        ids[i] = (int32_t)id;
        *sbp_name_slot(&m->ids, entry[i].key) = &ids[i];
        m->digest += sbp_random_key(0, (uint64_t)id, entry[i].key);
        if (ids[i] >= m->id_limit)
            m->id_limit = ids[i] + 1;
    }
    m->token = SBP_NEW(arena, const char *, m->id_limit);
    for (int i = 0; i < m->count; i++)
        m->token[ids[i]] = sbp_copy(arena, entry[i].key, strlen(entry[i].key) + 1);
    return SBP_OK;
}

/* As "a b" or as ["a", "b"]. */
static bool read_pair(sbp_bytes side[2], const sbp_value *merge)
{
    const char *space = strchr(merge->text, ' ');
    if (space) {
        side[0] = (sbp_bytes){merge->text, (size_t)(space - merge->text)};
        side[1] = (sbp_bytes){space + 1, strlen(space + 1)};
    }
    for (int s = 0; s < 2 && merge->members.count == 2; s++) {
        const char *text = merge->members.at[s].value->text;
        side[s] = (sbp_bytes){text, strlen(text)};
    }
    return side[0].size && side[1].size;
}

static sbp_status read_merges(sbp_bpe_model *m, sbp_arena *scratch, const sbp_value *merges,
                              sbp_error *err)
{
    for (int rank = 0; rank < merges->members.count; rank++) {
        const sbp_value *merge = merges->members.at[rank].value;
        sbp_bytes side[2] = {{0}};
        if (strncmp(merge->text, "#version", strlen("#version")) == 0)
            continue;
        if (!read_pair(side, merge))
            return SBP_BAD_INPUT(err, "its merge %d is not a pair of tokens", rank + 1);
        char *both = sbp_alloc(scratch, side[0].size + side[1].size + 1, 1);
        memcpy(both, side[0].data, side[0].size);
        memcpy(both + side[0].size, side[1].data, side[1].size);
        sbp_merge_pair pair = {.left = sbp_bpe_model_find(m, side[0].data, side[0].size),
                               .right = sbp_bpe_model_find(m, side[1].data, side[1].size)};
        int32_t id = sbp_bpe_model_find(m, both, strlen(both));
        if (pair.left < 0 || pair.right < 0 || id < 0)
            return SBP_BAD_INPUT(err,
                                 "its merge %d, to \"%.40s\", has a token that its vocab lacks",
                                 rank + 1, both);
        sbp_merges_add(&m->merges, pair, id);
        m->digest = sbp_random(sbp_random(m->digest, (uint64_t)pair.left), (uint64_t)pair.right);
        if (sbp_bytes_begin(side[1], SBP_WORD_MARK))
            m->joins_mark[(unsigned char)both[side[0].size - 1]] = true;
    }
    return SBP_OK;
}

sbp_status sbp_bpe_model_read(sbp_bpe_model *out, sbp_arena *arena, const sbp_value *model,
                              sbp_bpe_options options, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(arena);
    *out = (sbp_bpe_model){.options = options,
                           .ids.arena = arena,
                           .merges.by_pair.arena = arena,
                           .words.arena = sbp_arena_child(arena),
                           .unknown_id = -1};
    SBP_TRY(read_vocabulary(out, arena, sbp_value_get(model, "vocab"), err));
    SBP_TRY(read_merges(out, scratch, sbp_value_get(model, "merges"), err));
    for (int byte = 0; byte < 256; byte++) {
        const char *token = sbp_print(scratch, "<0x%02X>", (unsigned)byte);
        out->byte_id[byte] =
            options.falls_back_on_bytes ? sbp_bpe_model_find(out, token, strlen(token)) : -1;
    }
    if (options.unknown)
        out->unknown_id = sbp_bpe_model_find(out, options.unknown, strlen(options.unknown));
    out->has_mark = sbp_bpe_model_find(out, SBP_WORD_MARK, MARK_BYTES) >= 0;
    sbp_arena_free(scratch);
    return SBP_OK;
}

static bool append_bytes(sbp_ids *ids, sbp_arena *arena, const sbp_bpe_model *m, const char *text,
                         size_t size)
{
    for (size_t i = 0; i < size; i++)
        if (m->byte_id[(unsigned char)text[i]] < 0)
            return false;
    for (size_t i = 0; i < size; i++)
        *SBP_PUSH(arena, *ids) = m->byte_id[(unsigned char)text[i]];
    return true;
}

/* As in transformers, the unknown token waits for the next known character, even past bytes. */
static void append_characters(sbp_ids *ids, sbp_arena *arena, sbp_bpe_model *m, sbp_bytes word)
{
    bool unknown_waits = false;
    for (size_t at = 0, size = 0; at < word.size; at += size) {
        size = sbp_character_size(word.data + at);
        int32_t id = sbp_bpe_model_find(m, word.data + at, size);
        if (id < 0 && append_bytes(ids, arena, m, word.data + at, size))
            continue;
        if (unknown_waits && (id >= 0 || !m->options.fuses_unknown)) {
            *SBP_PUSH(arena, *ids) = m->unknown_id;
            unknown_waits = false;
        }
        if (id >= 0) {
            *SBP_PUSH(arena, *ids) = id;
            continue;
        }
        m->lost_letters++;
        m->unknown_ids += m->unknown_id >= 0 && !unknown_waits;
        unknown_waits = m->unknown_id >= 0;
    }
    if (unknown_waits)
        *SBP_PUSH(arena, *ids) = m->unknown_id;
}

static void remember(sbp_bpe_model *m, sbp_bytes word, const int32_t *ids, int count)
{
    if (m->words.count == MOST_KNOWN_WORDS) {
        sbp_arena *fresh = sbp_arena_child(m->ids.arena);
        sbp_arena_free(m->words.arena);
        m->words = (sbp_map){.arena = fresh};
    }
    int32_t *known = SBP_NEW(m->words.arena, int32_t, count + 1);
    known[0] = count;
    memcpy(known + 1, ids, (size_t)count * sizeof *ids);
    *sbp_map_slot(&m->words, word.data, word.size) = known;
}

static void append_merged(sbp_ids *ids, sbp_arena *arena, sbp_bpe_model *m, sbp_bytes word)
{
    bool is_short = word.size <= LONGEST_KNOWN_WORD;
    const int32_t *known = is_short ? sbp_map_find(&m->words, word.data, word.size) : NULL;
    if (known) {
        for (int i = 1; i <= known[0]; i++)
            *SBP_PUSH(arena, *ids) = known[i];
        return;
    }
    int first = ids->count;
    int64_t lost_before = m->lost_letters;
    append_characters(ids, arena, m, word);
    if (ids->count == first)
        return;
    ids->count = first + sbp_merges_apply(&m->merges, ids->at + first, ids->count - first);
    if (is_short && m->lost_letters == lost_before) /* losses are counted each time */
        remember(m, word, ids->at + first, ids->count - first);
}

/* Whether a word mark starts here that no merge can join to what is before it. */
static bool is_seam(const sbp_bpe_model *m, sbp_bytes word, size_t at)
{
    if (memcmp(word.data + at, SBP_WORD_MARK, MARK_BYTES) != 0 ||
        m->joins_mark[(unsigned char)word.data[at - 1]])
        return false;
    size_t before = sbp_character_before(word.data, at);
    return sbp_bpe_model_find(m, word.data + before, at - before) >= 0;
}

/* To a tokenizer in SentencePiece's style a whole document is one word. Its parts between seams
 * merge alone as they would together, and most of those have been seen before. */
void sbp_bpe_model_append(sbp_ids *ids, sbp_arena *arena, sbp_bpe_model *model, sbp_bytes word)
{
    int32_t whole =
        model->options.ignores_merges ? sbp_bpe_model_find(model, word.data, word.size) : -1;
    if (whole >= 0) {
        *SBP_PUSH(arena, *ids) = whole;
        return;
    }
    size_t start = 0;
    for (size_t at = 1; model->has_mark && at + MARK_BYTES <= word.size; at++)
        if (is_seam(model, word, at)) {
            append_merged(ids, arena, model, (sbp_bytes){word.data + start, at - start});
            start = at;
        }
    append_merged(ids, arena, model, (sbp_bytes){word.data + start, word.size - start});
}
