#include "runtime/tokenizer/bpe/added.h"

#include <stdlib.h>

#include "formats/quantity.h"
#include "runtime/tokenizer/bpe/pipeline.h"

typedef struct {
    sbp_bpe_tokens *tokens;
    sbp_arena *arena;
    const sbp_bpe_model *model;
    sbp_map places; /* in the list, by text */
    int32_t next_id;
} added_reader;

/* The ids in the files only give the order. */
typedef struct {
    int64_t id;
    int place;
    const char *text;
    const sbp_value *about;
} listed_token;

typedef SBP_LIST(listed_token) listed_tokens;

const char *sbp_bpe_token_text(const sbp_value *token)
{
    return token->is_string ? token->text : sbp_value_get(token, "content")->text;
}

static const sbp_value *find_member(const sbp_value *map, const char *key)
{
    for (int i = 0; map->kind == SBP_VALUE_MAP && i < map->members.count; i++)
        if (strcmp(map->members.at[i].key, key) == 0)
            return map->members.at[i].value;
    return NULL;
}

/* A config that lists the added tokens makes the two older files obsolete. */
static bool has_own_list(const sbp_bpe_source *source)
{
    return find_member(source->config, "added_tokens_decoder") != NULL;
}

const sbp_value *sbp_bpe_named_token(const sbp_bpe_source *source, const char *key)
{
    const sbp_value *mapped = has_own_list(source) ? NULL : find_member(source->map, key);
    return mapped ? mapped : find_member(source->config, key);
}

/* Later words on a token hold. It has the vocabulary's id, or else the next one. */
static sbp_status add(added_reader *r, const char *text, const sbp_value *about, bool is_special,
                      sbp_error *err)
{
    if (!*text)
        return SBP_OK;
    if (sbp_value_is(about, "single_word", "true"))
        return SBP_BAD_INPUT(err, "its added token %.40s has single_word, which is not supported",
                             text);
    void **place = sbp_name_slot(&r->places, text);
    if (!*place) {
        int32_t id = sbp_bpe_model_find(r->model, text, strlen(text));
        if (id < 0)
            id = r->next_id;
        if (id >= r->next_id)
            r->next_id = id + 1;
        *place = SBP_COPY(r->places.arena, &r->tokens->count, 1);
        *SBP_PUSH(r->arena, *r->tokens) =
            (sbp_bpe_token){.text = sbp_print(r->arena, "%s", text), .id = id};
    }
    sbp_bpe_token *token = &r->tokens->at[*(int *)*place];
    token->is_special = is_special || sbp_value_is(about, "special", "true");
    token->strips_left = sbp_value_is(about, "lstrip", "true");
    token->strips_right = sbp_value_is(about, "rstrip", "true");
    token->is_normalized = sbp_value_is(about, "normalized", "true") ||
                           (!token->is_special && !sbp_value_is(about, "normalized", "false"));
    return SBP_OK;
}

static void list(listed_tokens *out, sbp_arena *arena, const char *id, const char *text,
                 const sbp_value *about)
{
    listed_token token = {.place = out->count, .text = text ? text : "", .about = about};
    if (!id || !sbp_integer_parse(&token.id, id))
        token.id = INT64_MAX;
    *SBP_PUSH(arena, *out) = token;
}

static int by_id(const void *a, const void *b)
{
    const listed_token *x = a;
    const listed_token *y = b;
    if (x->id != y->id)
        return x->id < y->id ? -1 : 1;
    return x->place - y->place;
}

/* A class with its own steps reads the tokenizer.json's only if the config has none. */
static sbp_status add_listed(added_reader *r, const sbp_bpe_source *source, sbp_error *err)
{
    const sbp_value *own = sbp_value_get(source->root, "added_tokens");
    const sbp_value *configured = sbp_value_get(source->config, "added_tokens_decoder");
    sbp_arena *scratch = r->places.arena;
    listed_tokens all = {0};
    for (int i = 0; !has_own_list(source) && i < source->listed->members.count; i++) {
        const sbp_member *m = &source->listed->members.at[i];
        list(&all, scratch, m->value->text, m->key, m->value);
    }
    if (source->steps == source->root || !has_own_list(source))
        for (const sbp_member *m = own->members.at; m < SBP_END(own->members); m++)
            list(&all, scratch, sbp_value_get(m->value, "id")->text, sbp_bpe_token_text(m->value),
                 m->value);
    for (const sbp_member *m = configured->members.at; m < SBP_END(configured->members); m++)
        list(&all, scratch, m->key, sbp_bpe_token_text(m->value), m->value);
    if (all.count)
        qsort(all.at, (size_t)all.count, sizeof *all.at, by_id);
    for (int i = 0; i < all.count; i++)
        SBP_TRY(add(r, all.at[i].text, all.at[i].about, false, err));
    return SBP_OK;
}

static sbp_status add_if_new(added_reader *r, const sbp_value *token, sbp_error *err)
{
    const char *text = sbp_bpe_token_text(token);
    return sbp_name_find(&r->places, text) ? SBP_OK : add(r, text, token, true, err);
}

static sbp_status add_named(added_reader *r, const sbp_bpe_source *source, sbp_error *err)
{
    static const char *const keys[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};
    static const char *const lists[] = {"extra_special_tokens", "additional_special_tokens"};
    const sbp_value *config = source->config;
    for (int k = 0; k < SBP_COUNT(keys); k++) {
        const sbp_value *named = sbp_bpe_named_token(source, keys[k]);
        int place = r->tokens->count;
        SBP_TRY(add_if_new(r, named ? named : sbp_value_get(source->defaults, keys[k]), err));
        if (r->tokens->count > place)
            r->tokens->at[place].is_default = !named;
    }
    for (const sbp_member *m = config->members.at; m < SBP_END(config->members); m++) {
        const char *last_word = m->key ? strrchr(m->key, '_') : NULL;
        bool is_own_name = last_word && strcmp(last_word, "_token") == 0 && m->value->is_string;
        for (int k = 0; is_own_name && k < SBP_COUNT(keys); k++)
            is_own_name = strcmp(m->key, keys[k]) != 0;
        if (is_own_name)
            SBP_TRY(add_if_new(r, m->value, err));
    }
    for (int k = 0; k < SBP_COUNT(lists); k++) {
        const sbp_value *more = sbp_bpe_named_token(source, lists[k]);
        for (int i = 0; more && i < more->members.count; i++)
            SBP_TRY(add_if_new(r, more->members.at[i].value, err));
    }
    return SBP_OK;
}

sbp_status sbp_bpe_added_read(sbp_bpe_tokens *out, sbp_arena *arena, const sbp_bpe_source *source,
                              const sbp_bpe_model *model, sbp_error *err)
{
    added_reader r = {.tokens = out,
                      .arena = arena,
                      .model = model,
                      .places.arena = sbp_arena_child(arena),
                      .next_id = model->count};
    *out = (sbp_bpe_tokens){0};
    SBP_TRY(add_listed(&r, source, err));
    SBP_TRY(add_named(&r, source, err));
    sbp_arena_free(r.places.arena);
    return SBP_OK;
}
