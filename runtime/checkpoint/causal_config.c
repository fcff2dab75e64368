/* A causal model as a Hugging Face config.json: that of its source, with the run's own keys. */
#include <string.h>
#include <strings.h>

#include "runtime/checkpoint/checkpoint.h"

static const char *name_of(const sbp_key *key)
{
    return key->name + strlen("model.");
}

static const sbp_key *key_named(const char *name)
{
    const sbp_key *key = sbp_key_find(sbp_text_of("model.%s", name).text);
    return key && !key->about ? key : NULL;
}

/* What the user wrote for one of Hugging Face's keys, or NULL. */
static const sbp_assignment *own_value(const sbp_config *config, const char *name)
{
    const sbp_key *key = key_named(name);
    return key ? sbp_if_own(config->last.at[key - sbp_keys]) : NULL;
}

/* Whether the user has given the key, or one that says the same. */
static bool is_overridden(const sbp_config *config, const char *name)
{
    static const char *const synonyms[][3] = {
        {"num_experts", "num_local_experts", "n_routed_experts"},
        {"hidden_size", "n_embed"},
        {"num_attention_heads", "n_head"},
        {"num_hidden_layers", "n_layer"}};
    for (int s = 0; s < SBP_COUNT(synonyms); s++) {
        bool has_name = false;
        bool has_own = false;
        for (int i = 0; i < 3 && synonyms[s][i]; i++) {
            has_name |= strcmp(synonyms[s][i], name) == 0;
            has_own |= own_value(config, synonyms[s][i]) != NULL;
        }
        if (has_name && has_own)
            return true;
    }
    return own_value(config, name);
}

/* A YAML scalar has the type that it looks like. */
static void write_typed(sbp_json *json, const char *key, const sbp_value *value, bool are_floats)
{
    int64_t integer = 0;
    double number = 0;
    if (value->kind == SBP_VALUE_LIST || value->kind == SBP_VALUE_MAP) {
        sbp_json_open(json, key, value->kind == SBP_VALUE_MAP ? '{' : '[');
        for (const sbp_member *m = value->members.at; m < SBP_END(value->members); m++)
            write_typed(json, m->key, m->value,
                        are_floats && !(m->key && strstr(m->key, "position")));
        sbp_json_close(json, value->kind == SBP_VALUE_MAP ? '}' : ']');
    } else if (!value->kind || !strcasecmp(value->text, "true") ||
               !strcasecmp(value->text, "false")) {
        sbp_json_word(json, key,
                      !value->kind                      ? "null"
                      : strcasecmp(value->text, "true") ? "false"
                                                        : "true");
    } else if (!are_floats && sbp_integer_parse(&integer, value->text)) {
        sbp_json_integer(json, key, integer);
    } else if (sbp_quantity_parse(&number, value->text, SBP_IN_NUMBER, NULL) == SBP_OK) {
        sbp_config_write_float(json, key, number);
    } else {
        sbp_json_string(json, key, value->text);
    }
}

static void write_own(sbp_json *json, const sbp_assignment *own)
{
    const char *name = name_of(own->key);
    sbp_key_type type = own->is_unset ? SBP_KEY_ANY : own->key->type;
    if (own->is_unset && !own->fault && !own->key->may_be_null)
        return;
    if (type == SBP_KEY_BOOL)
        sbp_json_word(json, name, own->integer ? "true" : "false");
    else if (type == SBP_KEY_INTEGER)
        sbp_json_integer(json, name, own->integer);
    else if (type == SBP_KEY_CHOICE)
        sbp_json_string(json, name, own->text);
    else if (type == SBP_KEY_QUANTITY && own->key == SBP_KEY(query_pre_attn_scalar))
        write_typed(json, name, own->value, false);
    else
        write_typed(json, name, own->value,
                    type == SBP_KEY_QUANTITY || strstr(name, "rope_") == name ||
                        own->key == SBP_KEY(initializer_range));
}

typedef struct {
    sbp_json json;
    const sbp_model *model;
    const sbp_config *config;
    const sbp_value *source;
    sbp_map written;
} config_writer;

/* Whether the key is still to be written. From now on it is not. */
static bool takes(config_writer *w, const char *name)
{
    void **slot = sbp_name_slot(&w->written, name);
    bool is_free = !*slot;
    *slot = w;
    return is_free;
}

/* transformers has saved lists that follow from other keys, which the user may have changed. */
static void write_lists(config_writer *w)
{
    const sbp_model_facts *m = &w->model->facts;
    if (w->config->given.layer_types && takes(w, "layer_types")) {
        sbp_json_open(&w->json, "layer_types", '[');
        for (int64_t l = 0; l < m->layers; l++)
            sbp_json_string(&w->json, NULL,
                            sbp_key_choice(SBP_KEY(layer_types), (int)m->layer[l].mixer));
        sbp_json_close(&w->json, ']');
    }
    if (w->config->given.no_rope_layers && takes(w, "no_rope_layers")) {
        sbp_json_open(&w->json, "no_rope_layers", '[');
        for (int64_t l = 0; l < m->layers; l++)
            sbp_json_integer(&w->json, NULL, m->layer[l].has_rope);
        sbp_json_close(&w->json, ']');
    }
}

/* A base inside a map would hold over the user's own. */
static void write_with_base(config_writer *w, const char *key, const sbp_value *map,
                            const char *base_key)
{
    const sbp_assignment *base = own_value(w->config, base_key);
    sbp_json_open(&w->json, key, '{');
    for (const sbp_member *m = map->members.at; m < SBP_END(map->members); m++)
        if (m->value->kind == SBP_VALUE_MAP)
            write_with_base(w, m->key, m->value,
                            strcmp(m->key, "sliding_attention") ? base_key
                                                                : "rope_local_base_freq");
        else if (base && !base->is_unset && strcmp(m->key, "rope_theta") == 0)
            write_typed(&w->json, m->key, base->value, true);
        else
            sbp_config_write_value(&w->json, m->key, m->value);
    sbp_json_close(&w->json, '}');
}

/* The ids are the source's, unless the tokenizer is not. */
static void write_tokens(config_writer *w, const sbp_tokenizer *tokenizer)
{
    const struct {
        const char *key;
        int64_t id;
    } ids[] = {{"bos_token_id", tokenizer->start_id}, {"eos_token_id", tokenizer->end_id}};
    bool is_other = w->config->given.tokenizer || !w->source->kind;
    for (int i = 0; i < SBP_COUNT(ids) && is_other; i++)
        if (takes(w, ids[i].key))
            sbp_json_word(&w->json, ids[i].key,
                          ids[i].id < 0 ? "null" : sbp_text_of("%lld", (long long)ids[i].id).text);
    if (!w->config->last.pad_token_id && w->model->facts.padding < 0 && takes(w, "pad_token_id"))
        sbp_json_word(&w->json, "pad_token_id",
                      "null"); /* the default may be past the vocabulary */
}

void sbp_causal_config_write(FILE *out, const sbp_model_source *from)
{
    const sbp_family *family = from->model->family;
    config_writer w = {.json = {.file = out, .broken_depth = 1},
                       .model = from->model,
                       .config = from->config,
                       .source = from->source,
                       .written.arena = from->scratch};
    sbp_json_open(&w.json, NULL, '{');
    sbp_json_strings(&w.json, "architectures",
                     (sbp_words){(const char *[]){family->trained_as}, 1, 1});
    sbp_json_string(&w.json, "model_type",
                    strcmp(family->name, "gemma3") ? family->name : "gemma3_text");
    write_lists(&w);
    for (const sbp_key *key = sbp_keys; key < sbp_keys + SBP_KEY_COUNT; key++) {
        const sbp_assignment *own = strncmp(key->name, "model.", strlen("model."))
                                        ? NULL
                                        : own_value(w.config, name_of(key));
        if (own && sbp_config_key_is_kept(name_of(key)) && takes(&w, name_of(key)))
            write_own(&w.json, own);
    }
    write_tokens(&w, from->tokenizer);
    for (const sbp_member *m = w.source->members.at; m < SBP_END(w.source->members) && m->key;
         m++) {
        if (!sbp_config_key_is_kept(m->key) || is_overridden(w.config, m->key) ||
            !takes(&w, m->key))
            continue;
        if (m->value->kind == SBP_VALUE_MAP && strstr(m->key, "rope_") == m->key)
            write_with_base(&w, m->key, m->value, "rope_theta");
        else
            sbp_config_write_value(&w.json, m->key, m->value);
    }
    sbp_json_close(&w.json, '}');
}

static bool are_equal(const sbp_value *a, const sbp_value *b)
{
    double numbers[2];
    if (a->kind != b->kind || a->members.count != b->members.count)
        return false;
    for (int i = 0; i < a->members.count; i++) {
        const sbp_member *m = &a->members.at[i];
        if (!are_equal(m->value, m->key ? sbp_value_get(b, m->key) : b->members.at[i].value))
            return false;
    }
    return strcmp(a->text, b->text) == 0 ||
           (sbp_quantity_parse(&numbers[0], a->text, SBP_IN_NUMBER, NULL) == SBP_OK &&
            sbp_quantity_parse(&numbers[1], b->text, SBP_IN_NUMBER, NULL) == SBP_OK &&
            numbers[0] == numbers[1]);
}

static const char *in_words(sbp_arena *scratch, const sbp_assignment *given)
{
    return !given                                ? "not set"
           : given->value->kind == SBP_VALUE_MAP ? "a map"
                                                 : sbp_value_flat(scratch, given->value);
}

/* Dropout, the scale of fresh weights and the loss's terms are no part of the model. */
sbp_text sbp_causal_differences(sbp_arena *scratch, const sbp_config *there, const sbp_config *here)
{
    sbp_text all = {0};
    if (there->family != here->family)
        return sbp_text_of("model_type is %s there and %s here",
                           in_words(scratch, there->given.model_type), here->family->name);
    for (const sbp_key *key = sbp_keys; key < sbp_keys + SBP_KEY_COUNT; key++) {
        const sbp_assignment *a = there->given.at[key - sbp_keys];
        const sbp_assignment *b = here->given.at[key - sbp_keys];
        if (strncmp(key->name, "model.", strlen("model.")) != 0 || key->about ||
            !sbp_config_key_is_kept(name_of(key)) ||
            (key->type == SBP_KEY_ANY && !strstr(key->name, "rope_")) ||
            strstr(key->name, "drop") || strstr(key->name, "router_") ||
            key == SBP_KEY(layer_types) || key == SBP_KEY(no_rope_layers) ||
            (a && b &&
             (key->type == SBP_KEY_BOOL ? a->integer == b->integer
                                        : are_equal(a->value, b->value))) ||
            (!a && !b))
            continue;
        sbp_text_add(&all, "%s%s is %s there and %s here", all.text[0] ? ", " : "", name_of(key),
                     in_words(scratch, a), in_words(scratch, b));
    }
    return all;
}
