/* A run's samples in words, for a look before it starts. */
#include <inttypes.h>

#include "driver/request.h"
#include "formats/json/write.h"
#include "runtime/data/feed.h"
#include "runtime/weights/weights.h"

typedef struct {
    FILE *out;
    sbp_arena *arena;
    const sbp_feed *feed;
    int64_t number; /* of the sample, from 1 */
    int64_t row;    /* in the batch */
} shown_sample;

static const int32_t *row_of(const shown_sample *s, int input)
{
    return sbp_batch_row(&s->feed->batch, input, s->row);
}

static int64_t length_of(const shown_sample *s, int input)
{
    return s->feed->batch.input[input].shape.extent[1];
}

static sbp_bytes text_of(const shown_sample *s, int32_t id)
{
    const sbp_sentinels *sentinels = &s->feed->tokenizer.sentinels;
    int64_t number = (id - sentinels->first) * sentinels->step;
    if (number < 0 || number >= sbp_min(sentinels->count, s->feed->spans.spans))
        return sbp_tokenizer_decode(s->arena, &s->feed->tokenizer, id);
    const char *text = sbp_print(s->arena, "<extra_id_%" PRId64 ">", number);
    return (sbp_bytes){text, strlen(text)};
}

/* One line of UTF-8, in which nothing can steer a terminal. Bytes may be cut inside a character. */
static const char *printable(sbp_arena *arena, sbp_bytes text)
{
    char *out = sbp_alloc(arena, text.size + 1, strlen("\\xff"));
    for (size_t at = 0, used = 0, length = 0; at < text.size; at += length) {
        unsigned char first = (unsigned char)text.data[at];
        length = first < 0xc0 ? 1 : (size_t)__builtin_clz(~((unsigned)first << 24));
        bool is_whole = length <= text.size - at && sbp_is_utf8(text.data + at, length);
        if (is_whole && first >= ' ' && first != 0x7f &&
            !(first == 0xc2 && (unsigned char)text.data[at + 1] < 0xa0)) {
            memcpy(out + used, text.data + at, length);
            used += length;
        } else {
            length = 1;
            used += (size_t)(first == '\n' ? sprintf(out + used, "\\n")
                                           : sprintf(out + used, "\\x%02x", first));
        }
    }
    return out;
}

static const int32_t *mask_of(const shown_sample *s, int input)
{
    return row_of(s, input == SBP_LABELS && !sbp_model_is_causal(s->feed->model) ? SBP_DECODER_MASK
                                                                                 : SBP_MASK);
}

/* One side of one of the sample's examples. `*count` gets its tokens. A causal pair's input ends
 * where its labels begin. */
static const char *decode(int64_t *count, const shown_sample *s, int input, int32_t segment)
{
    const sbp_tokenizer *tokenizer = &s->feed->tokenizer;
    const int32_t *ids = row_of(s, input);
    bool ends_at_labels =
        input == SBP_INPUT_IDS && tokenizer->is_causal && s->feed->kind == SBP_DATA_PAIRS;
    bool begins = true;
    SBP_LIST(char) text = {0};
    *count = 0;
    for (int64_t i = 0; i < length_of(s, input); i++) {
        if (mask_of(s, input)[i] != segment || ids[i] < 0)
            continue;
        const sbp_bytes piece = text_of(s, ids[i]);
        for (size_t c = begins && tokenizer->marks_words && piece.data[0] == ' '; c < piece.size;
             c++)
            *SBP_PUSH(s->arena, text) = piece.data[c];
        begins = ids[i] == tokenizer->start_id;
        ++*count;
        if (ends_at_labels && row_of(s, SBP_LABELS)[i] >= 0)
            break;
    }
    return printable(s->arena, (sbp_bytes){text.at, (size_t)text.count});
}

static int32_t count_segments(const shown_sample *s)
{
    int32_t count = 0;
    for (int64_t i = 0; i < length_of(s, SBP_LABELS); i++)
        if (row_of(s, SBP_LABELS)[i] >= 0)
            count = mask_of(s, SBP_LABELS)[i];
    return count;
}

static void write_text(const shown_sample *s)
{
    for (int32_t segment = 1, segments = count_segments(s); segment <= segments; segment++) {
        int64_t count[SBP_SIDES];
        const char *input = decode(&count[SBP_INPUTS], s, SBP_INPUT_IDS, segment);
        const char *target = decode(&count[SBP_TARGETS], s, SBP_LABELS, segment);
        fprintf(s->out, "%ssample %" PRId64, s->number > 1 || segment > 1 ? "\n" : "", s->number);
        if (s->feed->packs)
            fprintf(s->out, ", pair %d of %d", (int)segment, (int)segments);
        if (s->feed->tokenizer.is_causal &&
            s->feed->spans.raw) /* each token is the last one's label */
            fprintf(s->out, ": %" PRId64 " tokens\n  text: %s\n", count[SBP_INPUTS], input);
        else
            fprintf(s->out, ": %" PRId64 " and %" PRId64 " tokens\n  input:  %s\n  target: %s\n",
                    count[SBP_INPUTS], count[SBP_TARGETS], input, target);
    }
}

static void write_json(const shown_sample *s)
{
    sbp_json json = {.file = s->out};
    sbp_json_open(&json, NULL, '{');
    for (int side = 0; side < SBP_SIDES; side++) {
        sbp_json_open(&json, side == SBP_INPUTS ? "inputs" : "targets", '[');
        for (int32_t segment = 1, segments = count_segments(s); segment <= segments; segment++)
            sbp_json_string(
                &json, NULL,
                decode(&(int64_t){0}, s, side == SBP_INPUTS ? SBP_INPUT_IDS : SBP_LABELS, segment));
        sbp_json_close(&json, ']');
    }
    for (int input = 0; input < SBP_LABEL_COUNT && length_of(s, input); input++) {
        bool is_shifted = input == SBP_LABELS && sbp_model_is_causal(s->feed->model);
        sbp_json_open(&json, is_shifted ? "shift_labels" : s->feed->batch.input[input].name, '[');
        for (int64_t i = 0; i < length_of(s, input); i++)
            sbp_json_integer(&json, NULL, row_of(s, input)[i]);
        sbp_json_close(&json, ']');
    }
    sbp_json_close(&json, '}');
}

static sbp_status open_feed(sbp_feed *out, sbp_warnings *warnings, const sbp_config *config,
                            bool evaluates, sbp_error *err)
{
    sbp_arena *arena = warnings->arena;
    sbp_safetensors weights;
    sbp_run_origin origin = {0};
    sbp_model *model = SBP_NEW(arena, sbp_model, 1);
    sbp_warn_of_all(warnings, config->warnings);
    SBP_TRY(sbp_resolve_trained(model, warnings, config, err));
    const sbp_feed_spec spec = {.config = config,
                                .model = model,
                                .sizes = model->batch,
                                .origin = &origin,
                                .evaluates = evaluates};
    SBP_TRY(sbp_weights_open(&weights, arena, config, config->settings.weights && !evaluates, err));
    origin.weights = weights.path;
    SBP_TRY(sbp_feed_open(out, arena, warnings, &spec, err));
    sbp_tokenizer_load_for_decoding(&out->tokenizer, arena, model->facts.vocabulary);
    if (out->tokenizer.warning)
        sbp_warn(warnings, "%s", out->tokenizer.warning);
    return SBP_OK;
}

static sbp_status write_samples(FILE *out, sbp_warnings *warnings, const sbp_config *config,
                                int64_t count, bool evaluates, sbp_format format, sbp_error *err)
{
    sbp_feed *feed = SBP_NEW(warnings->arena, sbp_feed, 1);
    shown_sample s = {.out = out, .feed = feed};
    int64_t truncated = 0;
    SBP_TRY(open_feed(feed, warnings, config, evaluates, err));
    for (bool has_more = true; has_more && s.number < count && !ferror(out);) {
        s.arena = sbp_arena_child(warnings->arena);
        sbp_batch_notes notes = {.warnings = sbp_warnings_in(s.arena),
                                 .news = sbp_warnings_in(s.arena)};
        if (feed->kind != SBP_DATA_BATCH)
            SBP_TRY(sbp_feed_next(&feed->batch, &notes, feed,
                                  evaluates ? SBP_HELD_OUT : SBP_TRAINING, err));
        sbp_warn_of_all(warnings, notes.warnings.lines);
        has_more = notes.counts.examples > 0;
        truncated += notes.counts.truncated[SBP_INPUTS] + notes.counts.truncated[SBP_TARGETS];
        for (s.row = 0; s.row < feed->sizes.samples && s.number < count; s.row++)
            if (count_segments(&s)) {
                s.number++;
                (format == SBP_FORMAT_JSON ? write_json : write_text)(&s);
            }
        sbp_arena_free(s.arena);
    }
    if (truncated)
        sbp_warn(warnings,
                 "%" PRId64 " inputs and targets of these batches are truncated, to "
                 "train.sequence_length and train.target_length",
                 truncated);
    return sbp_file_finish(out, err);
}

static sbp_status write_and_warn(FILE *out, FILE *warned, sbp_arena *arena,
                                 const sbp_config *config, int64_t count, bool evaluates,
                                 sbp_format format, sbp_error *err)
{
    sbp_warnings warnings = sbp_warnings_in(arena);
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    sbp_status status = write_samples(out, &warnings, config, count, evaluates, format, err);
    if (warned)
        fputs(warnings.text, warned);
    return status;
}

sbp_status sbp_samples_write(FILE *out, FILE *warnings, const sbp_config *config, int64_t count,
                             int of_evaluation, sbp_format format, sbp_error *err)
{
    SBP_RETURN_WITH_SCRATCH(
        arena, err,
        write_and_warn(out, warnings, arena, config, count, of_evaluation, format, err));
}
