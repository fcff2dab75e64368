#include "runtime/data/feed.h"

#include <inttypes.h>

#include "libsbp/base/random.h"

sbp_status sbp_feed_check(const sbp_config *config, sbp_error *err)
{
    const sbp_assignment *const sources[] = {config->given.text, config->given.tokens,
                                             config->given.batch_file};
    const char *first = NULL;
    for (int i = 0; i < SBP_COUNT(sources); i++) {
        if (!sources[i])
            continue;
        const char *key = sources[i]->key->name;
        if (first)
            return SBP_BAD_INPUT(err, "%s: %s and %s are both set; remove one, as with --set %s=~",
                                 sources[i]->where, first, key, key);
        first = key;
    }
    if (first)
        return SBP_OK;
    return SBP_BAD_INPUT(
        err, "%s: there is nothing to train on; set data.text, data.tokens or data.batch",
        config->name);
}

static sbp_status open_corpus(sbp_feed *feed, sbp_arena *arena, const sbp_config *config,
                              const sbp_run_origin *origin, sbp_error *err)
{
    const sbp_t5_spans *spans = &feed->spans;
    int64_t vocabulary = feed->model.vocab_size;
    if (spans->spans == 0)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " tokens are too few to hide a span in; use 11 or more",
                             SBP_WHERE(config, sequence_length), feed->sizes.source_length);
    if (feed->sizes.target_length < spans->targets)
        return SBP_BAD_INPUT(err,
                             "%s: span corruption gives %" PRId64
                             " targets; set train.target_length to that or more, or remove it",
                             SBP_WHERE(config, target_length), spans->targets);
    SBP_TRY(
        sbp_tokenizer_open(&feed->tokenizer, arena, config, origin, vocabulary, spans->spans, err));
    SBP_TRY(sbp_corpus_open(&feed->corpus, arena, config, &feed->tokenizer, vocabulary, err));
    for (sbp_part part = 0; part < SBP_PARTS; part++) {
        uint64_t seed = part == SBP_TRAINING ? (uint64_t)config->settings.seed : 0;
        feed->stream[part] = (sbp_shuffle){.arena = arena,
                                           .corpus = &feed->corpus,
                                           .part = part,
                                           .length = spans->raw,
                                           .seed = seed};
    }
    sbp_window window; /* so that too small a share is found now, and not after hours */
    return feed->has_held_out ? sbp_shuffle_next(&window, &feed->stream[SBP_HELD_OUT], err)
                              : SBP_OK;
}

sbp_status sbp_feed_open(sbp_feed *out, sbp_arena *arena, const sbp_config *config,
                         const sbp_t5 *model, sbp_batch_spec sizes, const sbp_run_origin *origin,
                         sbp_error *err)
{
    const sbp_assignment *fixed = config->given.batch_file;
    *out = (sbp_feed){.is_fixed = fixed != NULL,
                      .has_held_out = config->settings.validation > 0,
                      .model = *model,
                      .sizes = sizes,
                      .spans = sbp_t5_spans_for(sizes.source_length)};
    if (fixed && out->has_held_out)
        return SBP_BAD_INPUT(err, "%s: data.batch has nothing to hold out; remove data.validation",
                             SBP_WHERE(config, validation));
    if (fixed && origin)
        SBP_TRY(
            sbp_tokenizer_open(&out->tokenizer, arena, config, origin, model->vocab_size, 0, err));
    if (fixed)
        return sbp_error_at(fixed->where,
                            sbp_batch_read(&out->batch, arena, fixed->text, model, err), err);
    out->batch = sbp_batch_new(arena, &sizes);
    return origin ? open_corpus(out, arena, config, origin, err) : SBP_OK;
}

/* The length of the next of `parts` runs that share `total` ids, with every split as likely: each
 * gap between two ids is a cut with the chance that is left for it. */
static int64_t draw_run(uint64_t key, uint64_t *draws, int64_t total, int64_t parts)
{
    int64_t length = 1;
    while (length < total &&
           (int64_t)(sbp_random(key, (*draws)++) % (uint64_t)(total - length)) >= parts - 1)
        length++;
    return length;
}

/* Kept and hidden runs alternate. The input has a sentinel in place of each hidden run, and the
 * target has each sentinel followed by its run. */
static void corrupt(int32_t *input, int32_t *target, const sbp_feed *feed, sbp_window window)
{
    const sbp_tokenizer *tokenizer = &feed->tokenizer;
    int64_t left[2] = {feed->spans.raw - feed->spans.hidden, feed->spans.hidden};
    uint64_t draws = 0;
    for (int64_t span = 0; span < feed->spans.spans; span++) {
        int32_t sentinel = (int32_t)(tokenizer->sentinels.first + span * tokenizer->sentinels.step);
        *target++ = sentinel;
        for (int hidden = 0; hidden < 2; hidden++) {
            int64_t length = draw_run(window.key, &draws, left[hidden], feed->spans.spans - span);
            for (left[hidden] -= length; length > 0; length--)
                if (hidden)
                    *target++ = *window.ids++;
                else
                    *input++ = *window.ids++;
        }
        *input++ = sentinel;
    }
    *input = *target = (int32_t)tokenizer->end_id;
}

sbp_status sbp_feed_next(sbp_feed *feed, sbp_part part, sbp_error *err)
{
    if (feed->is_fixed)
        return SBP_OK;
    const sbp_batch_spec *sizes = &feed->sizes;
    int32_t *inputs = feed->batch.input[SBP_INPUT_IDS].values;
    int32_t *labels = feed->batch.input[SBP_LABELS].values;
    for (int64_t i = 0; i < sizes->samples * sizes->target_length; i++)
        labels[i] = SBP_IGNORED_LABEL;
    const sbp_position start = feed->stream[part].at;
    for (int64_t i = 0; i < sizes->samples; i++) {
        sbp_window window;
        sbp_status status = sbp_shuffle_next(&window, &feed->stream[part], err);
        if (status != SBP_OK) {
            feed->stream[part].at = start;
            return status;
        }
        if (part == SBP_HELD_OUT && window.epoch > 0)
            break;
        corrupt(inputs + i * sizes->source_length, labels + i * sizes->target_length, feed, window);
    }
    sbp_batch_count_labels(&feed->batch);
    return sbp_batch_shift_labels(&feed->batch, &feed->model, err);
}

static int64_t digest_of(const sbp_feed *feed, int64_t size)
{
    const sbp_shuffle *stream = &feed->stream[SBP_TRAINING];
    const int64_t facts[] = {size, feed->corpus.blocks[SBP_TRAINING], stream->length,
                             feed->tokenizer.sentinels.first};
    uint64_t digest = stream->seed;
    for (int i = 0; i < SBP_COUNT(facts); i++)
        digest = sbp_random(digest, (uint64_t)facts[i]);
    return (int64_t)(digest >> 12); /* which JSON holds exactly */
}

sbp_data_place sbp_feed_place(const sbp_feed *feed)
{
    const sbp_shuffle *stream = &feed->stream[SBP_TRAINING];
    sbp_content content = feed->corpus.content;
    if (feed->is_fixed)
        content.all = sbp_crc_of(sbp_batch_bytes(&feed->batch));
    return (sbp_data_place){.at = stream->at,
                            .digest = digest_of(feed, feed->corpus.length[SBP_TRAINING]),
                            .has_content = true,
                            .order =
                                digest_of(feed, feed->is_fixed ? 0 : sbp_shuffle_groups(stream)),
                            .content = content};
}

/* Files whose beginnings or ends are all as they were, and which make the same blocks, were edited
 * and not replaced. Starting again would repeat all that was read. */
sbp_status sbp_feed_seek(const char **warning, sbp_feed *feed, const sbp_data_place *saved,
                         sbp_error *err)
{
    const sbp_data_place own = sbp_feed_place(feed);
    sbp_shuffle *stream = &feed->stream[SBP_TRAINING];
    bool is_same = saved->digest == own.digest &&
                   (!saved->has_content || saved->content.all == own.content.all);
    bool is_edited =
        saved->has_content && saved->order == own.order &&
        (saved->content.heads == own.content.heads || saved->content.tails == own.content.tails);
    bool is_inside = true;
    *warning = NULL;
    if (feed->is_fixed) {
        *warning = is_same ? NULL : "data.batch is not the data of the checkpoint's run";
        return SBP_OK;
    }
    if (!is_same && !is_edited) {
        *warning = "the data, its length, its sentinels or the seed is not the checkpoint's, so "
                   "reading starts again at its beginning";
        return SBP_OK;
    }
    stream->at = saved->at;
    if (is_same)
        SBP_TRY(sbp_shuffle_check_place(&is_inside, stream, err));
    else
        *warning = "the data is not the checkpoint's: it was changed in places. Reading goes on "
                   "from where it was";
    if (!is_inside) {
        stream->at = (sbp_position){0};
        *warning = "the checkpoint's position lies past the data's end, so reading starts again at "
                   "its beginning";
    }
    return SBP_OK;
}

const char *sbp_feed_describe(sbp_arena *arena, const sbp_feed *feed)
{
    const sbp_corpus *corpus = &feed->corpus;
    if (feed->is_fixed)
        return sbp_print(arena, "one fixed batch of %" PRId64 " samples", feed->sizes.samples);
    const char *files =
        sbp_print(arena, "%s file%s of %s, %s bytes", sbp_count_text(corpus->files.count).text,
                  corpus->files.count == 1 ? "" : "s", corpus->is_text ? "text" : "ids",
                  sbp_count_text(corpus->size_bytes).text);
    return corpus->is_text
               ? sbp_print(arena, "%s; tokenizer: %s", files, feed->tokenizer.files.name)
               : files;
}
