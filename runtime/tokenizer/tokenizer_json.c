/* A T5's tokenizer.json was converted from a SentencePiece model, and still has all of it: the
 * pieces, their scores, and the normaliser's table. This writes them back as the ModelProto of
 * sentencepiece_model.proto. */
#include "runtime/tokenizer/tokenizer_json.h"

#include <math.h>
#include <string.h>

#include "formats/protobuf.h"
#include "formats/quantity.h"
#include "libsbp/base/map.h"

enum { MOST_IDS = 1 << 30 };

/* The numbers of the proto's fields and values. */
enum { MODEL_PIECES = 1, MODEL_NORMALIZER = 3, NORMALIZER_TABLE = 2 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { NORMAL = 1, UNKNOWN = 2, CONTROL = 3 };

typedef SBP_LIST(char) proto_buffer;

static void put_bytes(proto_buffer *out, sbp_arena *arena, const void *data, size_t size)
{
    for (size_t i = 0; i < size; i++)
        *SBP_PUSH(arena, *out) = ((const char *)data)[i];
}

static void put_varint(proto_buffer *out, sbp_arena *arena, size_t value)
{
    for (; value >= 0x80; value >>= 7)
        *SBP_PUSH(arena, *out) = (char)(value | 0x80);
    *SBP_PUSH(arena, *out) = (char)value;
}

static void put_sized(proto_buffer *out, sbp_arena *arena, size_t field, const char *data,
                      size_t size)
{
    put_varint(out, arena, field << 3 | SBP_WIRE_SIZED);
    put_varint(out, arena, size);
    put_bytes(out, arena, data, size);
}

static sbp_status from_base64(proto_buffer *out, sbp_arena *arena, const char *text, sbp_error *err)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    uint32_t bits = 0;
    for (int held = 0; *text && *text != '='; text++) {
        const char *digit = strchr(digits, *text);
        if (!digit)
            return SBP_BAD_INPUT(err, "its precompiled_charsmap is damaged; save it again");
        bits = bits << 6 | (uint32_t)(digit - digits);
        held += 6;
        if (held >= 8) {
            held -= 8;
            *SBP_PUSH(arena, *out) = (char)(bits >> held);
        }
    }
    return SBP_OK;
}

/* SentencePiece always trims and merges spaces, and puts a mark before each word. */
static bool is_built_in(const sbp_value *step)
{
    if (sbp_value_is(step, "type", "Replace"))
        return sbp_value_is(sbp_value_get(step, "pattern"), "Regex", " {2,}") &&
               (sbp_value_is(step, "content", " ") ||
                sbp_value_is(step, "content", "\xe2\x96\x81"));
    if (sbp_value_is(step, "type", "Metaspace"))
        return sbp_value_is(step, "replacement", "\xe2\x96\x81") &&
               !sbp_value_is(step, "add_prefix_space", "false") &&
               !sbp_value_is(step, "prepend_scheme", "never");
    return step->kind == SBP_VALUE_NULL || sbp_value_is(step, "type", "Strip") ||
           sbp_value_is(step, "type", "WhitespaceSplit");
}

/* Leaves the normaliser's table, if a step has one. */
static sbp_status read_steps(proto_buffer *table, sbp_arena *arena, const sbp_value *step,
                             sbp_error *err)
{
    if (sbp_value_is(step, "type", "Precompiled") && !table->count)
        return from_base64(table, arena, sbp_value_get(step, "precompiled_charsmap")->text, err);
    if (!sbp_value_is(step, "type", "Sequence"))
        return is_built_in(step) ? SBP_OK
                                 : SBP_BAD_INPUT(err, "SentencePiece cannot repeat its %.40s step",
                                                 sbp_value_get(step, "type")->text);
    const sbp_value *steps = sbp_value_get(step, "normalizers");
    if (!steps->kind)
        steps = sbp_value_get(step, "pretokenizers");
    for (int i = 0; i < steps->members.count; i++)
        SBP_TRY(read_steps(table, arena, steps->members.at[i].value, err));
    return SBP_OK;
}

static sbp_status add_token(sbp_added_tokens *added, sbp_arena *arena, const char *text,
                            const char *id_text, const sbp_value *about, sbp_error *err)
{
    int64_t id = 0;
    if (!text || !*text || !id_text || !sbp_integer_parse(&id, id_text) || id < 0 || id > MOST_IDS)
        return SBP_BAD_INPUT(err, "an added token lacks its text or its id");
    if (sbp_value_is(about, "single_word", "true"))
        return SBP_BAD_INPUT(err, "its added token %.40s has single_word, which is not supported",
                             text);
    *SBP_PUSH(arena, *added) =
        (sbp_added_token){.text = sbp_print(arena, "%s", text), .id = (int32_t)id};
    return SBP_OK;
}

sbp_status sbp_added_tokens_read(sbp_added_tokens *added, sbp_arena *arena, const sbp_value *config,
                                 const sbp_value *listed, sbp_error *err)
{
    const sbp_value *by_id = sbp_value_get(config, "added_tokens_decoder");
    for (const sbp_member *m = by_id->members.at; m < SBP_END(by_id->members); m++)
        SBP_TRY(add_token(added, arena, sbp_value_get(m->value, "content")->text, m->key, m->value,
                          err));
    for (const sbp_member *m = listed->members.at; m < SBP_END(listed->members); m++)
        SBP_TRY(add_token(added, arena, m->key, m->value->text, m->value, err));
    return SBP_OK;
}

static sbp_status put_pieces(proto_buffer *out, sbp_arena *arena, const sbp_value *model,
                             const sbp_added_tokens *added, sbp_error *err)
{
    const sbp_value *vocabulary = sbp_value_get(model, "vocab");
    sbp_map controls = {.arena = arena};
    proto_buffer piece = {0};
    int64_t unknown = 0;
    if (vocabulary->kind != SBP_VALUE_LIST ||
        !sbp_integer_parse(&unknown, sbp_value_get(model, "unk_id")->text))
        return SBP_BAD_INPUT(err, "it is no Unigram tokenizer with an unknown token, as T5's is");
    if (sbp_value_is(model, "byte_fallback", "true"))
        return SBP_BAD_INPUT(err, "its byte_fallback is not supported");
    for (int i = 0; i < added->count; i++)
        *sbp_name_slot(&controls, added->at[i].text) = &controls;
    for (int id = 0; id < vocabulary->members.count; id++) {
        const sbp_value *pair = vocabulary->members.at[id].value;
        double score = 0;
        if (pair->members.count != 2 || sbp_quantity_parse(&score, pair->members.at[1].value->text,
                                                           SBP_IN_NUMBER, NULL) != SBP_OK)
            return SBP_BAD_INPUT(err, "its piece %d is not a text with a score", id);
        const char *text = pair->members.at[0].value->text;
        size_t type =
            sbp_name_find(&controls, text) || strcmp(text, "</s>") == 0 ? CONTROL : NORMAL;
        piece.count = 0;
        put_sized(&piece, arena, PIECE_TEXT, text, strlen(text));
        put_varint(&piece, arena, PIECE_SCORE << 3 | SBP_WIRE_FIXED32);
        put_bytes(&piece, arena, &(float){(float)score}, sizeof(float));
        put_varint(&piece, arena, PIECE_TYPE << 3 | SBP_WIRE_VARINT);
        put_varint(&piece, arena, id == unknown ? UNKNOWN : type);
        put_sized(out, arena, MODEL_PIECES, piece.at, (size_t)piece.count);
    }
    return SBP_OK;
}

sbp_status sbp_tokenizer_json_read(sbp_bytes *model, sbp_added_tokens *added, sbp_arena *arena,
                                   const sbp_value *root, sbp_error *err)
{
    const sbp_value *tokens = sbp_value_get(root, "added_tokens");
    proto_buffer proto = {0};
    proto_buffer table = {0};
    proto_buffer normalizer = {0};
    for (const sbp_member *m = tokens->members.at; m < SBP_END(tokens->members); m++)
        SBP_TRY(add_token(added, arena, sbp_value_get(m->value, "content")->text,
                          sbp_value_get(m->value, "id")->text, m->value, err));
    SBP_TRY(put_pieces(&proto, arena, sbp_value_get(root, "model"), added, err));
    SBP_TRY(read_steps(&table, arena, sbp_value_get(root, "normalizer"), err));
    SBP_TRY(read_steps(&table, arena, sbp_value_get(root, "pre_tokenizer"), err));
    put_sized(&normalizer, arena, NORMALIZER_TABLE, table.at, (size_t)table.count);
    put_sized(&proto, arena, MODEL_NORMALIZER, normalizer.at, (size_t)normalizer.count);
    *model = (sbp_bytes){proto.at, (size_t)proto.count};
    return SBP_OK;
}

/* Pieces in another order, as "7" "77" and "77" "7", have the same score. transformers adds scores
 * as doubles, finds the tie, and takes the first. SentencePiece's floats are as exact only for
 * scores on a grid. This one holds sums up to 512, and a coarser one would make ties of its own. */
sbp_bytes sbp_pieces_round_scores(sbp_arena *arena, sbp_bytes model)
{
    const float grid = 0x1p-15F;
    char *copy = sbp_copy(arena, model.data, model.size);
    sbp_bytes rest = model;
    for (sbp_bytes piece; sbp_wire_find(&piece, &rest, MODEL_PIECES, SBP_WIRE_SIZED);) {
        sbp_bytes field;
        float score = 0;
        if (!sbp_wire_find(&field, &piece, PIECE_SCORE, SBP_WIRE_FIXED32))
            continue;
        memcpy(&score, field.data, sizeof score);
        score = grid * rintf(score / grid);
        memcpy(copy + (field.data - model.data), &score, sizeof score);
    }
    return (sbp_bytes){copy, model.size};
}
