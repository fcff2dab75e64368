#include "runtime/checkpoint/state.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "formats/json/write.h"
#include "formats/quantity.h"
#include "formats/value.h"

static const char format[] = "sbp-checkpoint";
enum { VERSION = 2 };

int64_t sbp_crc_of(sbp_bytes bytes)
{
    return (int64_t)crc32_z(0, (const Bytef *)bytes.data, bytes.size);
}

const char *sbp_recorded_find(const sbp_recorded_list *settings, const char *key)
{
    for (int i = 0; i < settings->count; i++)
        if (strcmp(settings->at[i].key, key) == 0)
            return settings->at[i].value;
    return "";
}

static void write_shards(sbp_json *json, const sbp_shards_position *at)
{
    sbp_json_integer(json, "shards", at->taken);
    sbp_json_open(json, "lanes", '[');
    for (int l = 0; l < SBP_MOST_LANES; l++)
        sbp_json_integers(json, NULL,
                          (int64_t[]){at->lane[l].turn, at->lane[l].offset, at->lane[l].is_checked},
                          3);
    sbp_json_close(json, ']');
}

static void write_data(sbp_json *json, const char *key, const sbp_data_place *data)
{
    sbp_json_open(json, key, '{');
    sbp_json_integer(json, "epoch", data->at.epoch);
    sbp_json_integer(json, "group", data->at.group);
    sbp_json_integer(json, "window", data->at.window);
    if (data->at.shards.taken)
        write_shards(json, &data->at.shards);
    sbp_json_integer(json, "digest", data->digest);
    sbp_json_integer(json, "order", data->order);
    sbp_json_integer(json, "content", data->content.all);
    sbp_json_integer(json, "heads", data->content.heads);
    sbp_json_integer(json, "tails", data->content.tails);
    sbp_json_close(json, '}');
}

/* It leaves the map open, for the ending. */
static void write_members(FILE *out, const void *state)
{
    const sbp_training_state *s = state;
    sbp_json json = {.file = out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_json_string(&json, "format", format);
    sbp_json_integer(&json, "version", VERSION);
    sbp_json_integer(&json, "step", s->step);
    sbp_json_integer(&json, "examples", s->examples);
    sbp_json_integer(&json, "tokens", s->tokens);
    if (s->base)
        sbp_json_string(&json, "base", sbp_text_of("%016" PRIx64, s->base).text);
    write_data(&json, "data", s->sources.at);
    if (s->sources.count > 1) {
        sbp_json_open(&json, "more_data", '[');
        for (int i = 1; i < s->sources.count; i++)
            write_data(&json, NULL, &s->sources.at[i]);
        sbp_json_close(&json, ']');
    }
    if (s->scale.is_dynamic) {
        sbp_json_open(&json, "loss_scale", '{');
        sbp_json_integer(&json, "exponent", s->scale.exponent);
        sbp_json_integer(&json, "calm_steps", s->scale.calm_steps);
        sbp_json_close(&json, '}');
    }
    sbp_json_open(&json, "settings", '{');
    for (int i = 0; i < s->settings.count; i++)
        sbp_json_string(&json, s->settings.at[i].key, s->settings.at[i].value);
    sbp_json_close(&json, '}');
    sbp_json_open(&json, "files", '{');
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        if (s->files >> f & 1)
            sbp_json_integer(&json, sbp_file_names[f], s->crc[f]);
    sbp_json_close(&json, '}');
    sbp_json_open(&json, "tensors", '{');
    for (const sbp_tensor_checksum *t = s->tensors.at; t < SBP_END(s->tensors); t++)
        sbp_json_string(&json, t->name, sbp_text_of("%016" PRIx64, t->checksum).text);
    sbp_json_close(&json, '}');
}

/* The file's last member is the CRC of all before it. */
static sbp_text ending_of(sbp_bytes members)
{
    return sbp_text_of(",\n  \"crc\": \"%08" PRIx64 "\"\n}\n", (uint64_t)sbp_crc_of(members));
}

static bool is_intact(sbp_bytes text)
{
    size_t length = strlen(ending_of((sbp_bytes){"", 0}).text);
    if (text.size < length)
        return false;
    const sbp_bytes members = {text.data, text.size - length};
    return memcmp(text.data + members.size, ending_of(members).text, length) == 0;
}

sbp_status sbp_training_state_text(sbp_bytes *out, sbp_arena *arena,
                                   const sbp_training_state *state, sbp_error *err)
{
    sbp_bytes members;
    SBP_TRY(sbp_file_capture(&members, arena, write_members, state, err));
    const char *text = sbp_print(arena, "%s%s", members.data, ending_of(members).text);
    *out = (sbp_bytes){text, strlen(text)};
    return SBP_OK;
}

static bool read_count(int64_t *out, const sbp_value *map, const char *key)
{
    return sbp_integer_parse(out, sbp_value_get(map, key)->text) && *out >= 0;
}

static bool read_shards(sbp_shards_position *out, const sbp_value *data)
{
    const sbp_value *lanes = sbp_value_get(data, "lanes");
    if (lanes->kind == SBP_VALUE_NULL)
        return true;
    bool is_valid =
        read_count(&out->taken, data, "shards") && lanes->members.count == SBP_MOST_LANES;
    for (int l = 0; l < SBP_MOST_LANES && is_valid; l++) {
        const sbp_value *numbers = lanes->members.at[l].value;
        sbp_lane_position *lane = &out->lane[l];
        int64_t *const own[] = {&lane->turn, &lane->offset, &lane->is_checked};
        is_valid = numbers->members.count == SBP_COUNT(own);
        for (int i = 0; i < SBP_COUNT(own) && is_valid; i++)
            is_valid =
                sbp_integer_parse(own[i], numbers->members.at[i].value->text) && *own[i] >= 0;
    }
    return is_valid;
}

static bool read_data(sbp_data_place *out, const sbp_value *data)
{
    out->has_content = read_count(&out->order, data, "order") &&
                       read_count(&out->content.all, data, "content") &&
                       read_count(&out->content.heads, data, "heads") &&
                       read_count(&out->content.tails, data, "tails");
    return read_count(&out->digest, data, "digest") && read_count(&out->at.epoch, data, "epoch") &&
           read_count(&out->at.group, data, "group") &&
           read_count(&out->at.window, data, "window") && read_shards(&out->at.shards, data);
}

static bool read_sources(sbp_training_state *out, sbp_arena *arena, const sbp_value *root)
{
    const sbp_value *more = sbp_value_get(root, "more_data");
    bool is_valid = read_data(SBP_PUSH(arena, out->sources), sbp_value_get(root, "data"));
    for (int i = 0; i < more->members.count && is_valid; i++)
        is_valid = read_data(SBP_PUSH(arena, out->sources), more->members.at[i].value);
    if (!read_count(&out->examples, root, "examples") || !read_count(&out->tokens, root, "tokens"))
        out->examples = out->tokens = 0;
    return is_valid;
}

static bool read_scale(sbp_loss_scale *out, const sbp_value *scale)
{
    out->is_dynamic = scale->kind != SBP_VALUE_NULL;
    return !out->is_dynamic || (read_count(&out->exponent, scale, "exponent") &&
                                out->exponent <= SBP_MOST_SCALE_EXPONENT &&
                                read_count(&out->calm_steps, scale, "calm_steps"));
}

static void read_records(sbp_training_state *out, sbp_arena *arena, const sbp_value *root)
{
    const sbp_value *settings = sbp_value_get(root, "settings");
    const sbp_value *tensors = sbp_value_get(root, "tensors");
    out->base = strtoull(sbp_value_get(root, "base")->text, NULL, 16);
    for (const sbp_member *m = settings->members.at; m < SBP_END(settings->members) && m->key; m++)
        *SBP_PUSH(arena, out->settings) = (sbp_recorded){.key = m->key, .value = m->value->text};
    for (const sbp_member *m = tensors->members.at; m < SBP_END(tensors->members) && m->key; m++)
        *SBP_PUSH(arena, out->tensors) =
            (sbp_tensor_checksum){.name = m->key, .checksum = strtoull(m->value->text, NULL, 16)};
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_STATE; f++)
        if (read_count(&out->crc[f], sbp_value_get(root, "files"), sbp_file_names[f]))
            out->files |= 1U << f;
}

sbp_status sbp_training_state_read(sbp_training_state *out, sbp_arena *arena, const char *path,
                                   sbp_error *err)
{
    const sbp_value *root = NULL;
    sbp_bytes text;
    int64_t version = 0;
    SBP_TRY(sbp_file_read(&text, arena, path, SBP_MOST_CONFIG_BYTES, err));
    SBP_TRY(sbp_json_parse(&root, arena, text, path, err));
    if (read_count(&version, root, "version") && version > VERSION)
        return SBP_BAD_INPUT(err,
                             "%s has version %" PRId64 ", and this sbp reads up to %d; upgrade sbp",
                             path, version, VERSION);
    *out = (sbp_training_state){.has_checksums = version > 1 || sbp_value_get(root, "crc")->kind};
    if (out->has_checksums && !is_intact(text))
        return SBP_BAD_INPUT(err, "%s is damaged, or was edited: it does not match its checksum",
                             path);
    if (!sbp_value_is(root, "format", format) || version < 1 ||
        !read_count(&out->step, root, "step") || !read_sources(out, arena, root) ||
        !read_scale(&out->scale, sbp_value_get(root, "loss_scale")))
        return SBP_BAD_INPUT(err, "%s is damaged", path);
    if (out->has_checksums)
        read_records(out, arena, root);
    else
        out->files = 1U << SBP_FILE_CONFIG | 1U << SBP_FILE_WEIGHTS | 1U << SBP_FILE_PIECES |
                     1U << SBP_FILE_TOKENIZER_CONFIG | 1U << SBP_FILE_MOMENTS;
    return SBP_OK;
}
