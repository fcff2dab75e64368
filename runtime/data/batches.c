/* From examples to a batch's tensors. */
#include "libsbp/base/random.h"
#include "runtime/data/feed.h"

static void fill(const sbp_input *input, int64_t value)
{
    for (int64_t i = sbp_shape_elements(&input->shape) - 1; i >= 0; i--)
        input->values[i] = (int32_t)value;
}

/* A mask has the number of each token's pair in its sample, and 0 for padding. Windows fill their
 * samples, so for them it has ones. */
void sbp_batch_clear(sbp_batch *batch, const sbp_feed *feed)
{
    bool has_pairs = feed->kind == SBP_DATA_PAIRS;
    fill(&batch->input[SBP_INPUT_IDS], feed->model->t5.pad_token_id);
    fill(&batch->input[SBP_DECODER_IDS], feed->model->t5.pad_token_id);
    fill(&batch->input[SBP_LABELS], SBP_IGNORED_LABEL);
    fill(&batch->input[SBP_MASK], !has_pairs);
    fill(&batch->input[SBP_DECODER_MASK], !has_pairs);
    memset(feed->used, 0, (size_t)feed->sizes.samples * sizeof *feed->used);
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
 * target has each sentinel followed by its run. After the last sentinel the first comes again. */
static void corrupt(sbp_batch *batch, const sbp_feed *feed, int64_t sample, sbp_example window)
{
    const sbp_sentinels *sentinels = &feed->tokenizer.sentinels;
    int32_t *input = sbp_batch_row(batch, SBP_INPUT_IDS, sample);
    int32_t *target = sbp_batch_row(batch, SBP_LABELS, sample);
    int64_t left[2] = {feed->spans.raw - feed->spans.hidden, feed->spans.hidden};
    uint64_t draws = 0;
    for (int64_t span = 0; span < feed->spans.spans; span++) {
        int32_t sentinel = (int32_t)(sentinels->first + span % sentinels->count * sentinels->step);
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
    *input = *target = (int32_t)feed->tokenizer.end_id;
}

void sbp_batch_add_window(sbp_batch *batch, const sbp_feed *feed, int64_t sample,
                          sbp_example window)
{
    size_t size_bytes = (size_t)feed->sizes.source_length * sizeof *window.ids;
    if (!sbp_model_is_causal(feed->model)) {
        corrupt(batch, feed, sample, window);
        return;
    }
    memcpy(sbp_batch_row(batch, SBP_INPUT_IDS, sample), window.ids, size_bytes);
    memcpy(sbp_batch_row(batch, SBP_LABELS, sample), window.ids + 1, size_bytes);
}

/* The target continues the input, and only it has labels. If they are too long, the input loses its
 * beginning and the target its end, and each keeps at least half of the sample. */
static bool add_causal_pair(sbp_batch *batch, sbp_batch_counts *counts, const sbp_feed *feed,
                            int64_t first, sbp_example pair)
{
    int64_t room = feed->sizes.source_length + 1;
    int64_t target = sbp_min(pair.target, sbp_max(room / 2, room - pair.input));
    int64_t input = sbp_min(pair.input, room - target);
    int64_t length = sbp_max(1, input + target - 1);
    const int32_t *ids = pair.ids + pair.input - input;
    int64_t s = first;
    while (s < feed->sizes.samples && feed->used[s].inputs + length >= room)
        s++;
    if (s == feed->sizes.samples)
        return false;
    sbp_sample_use *used = &feed->used[s];
    used->pairs++;
    for (int64_t i = 0; i < length; i++, used->inputs++) {
        sbp_batch_row(batch, SBP_INPUT_IDS, s)[used->inputs] = ids[i];
        sbp_batch_row(batch, SBP_MASK, s)[used->inputs] = (int32_t)used->pairs;
        if (i + 1 >= input && i + 1 < input + target)
            sbp_batch_row(batch, SBP_LABELS, s)[used->inputs] = ids[i + 1];
    }
    counts->truncated[SBP_INPUTS] += input < pair.input;
    counts->truncated[SBP_TARGETS] += target < pair.target;
    return true;
}

/* What is cut off keeps its end id, as in transformers. */
static void put_side(int32_t *out, int32_t *mask, const int32_t *ids, int64_t length,
                     int64_t segment, const sbp_feed *feed)
{
    for (int64_t i = 0; i < length; i++) {
        out[i] = i + 1 < length ? ids[i] : (int32_t)feed->tokenizer.end_id;
        mask[i] = (int32_t)segment;
    }
}

/* T5's position bias depends on distances alone, so a pair gives the same wherever it lies. */
bool sbp_batch_add_pair(sbp_batch *batch, sbp_batch_counts *counts, const sbp_feed *feed,
                        int64_t first, sbp_example pair)
{
    const sbp_batch_spec *sizes = &feed->sizes;
    if (sbp_model_is_causal(feed->model))
        return add_causal_pair(batch, counts, feed, first, pair);
    int64_t input = sbp_min(pair.input, sizes->source_length);
    int64_t target = sbp_min(pair.target, sizes->target_length);
    for (int64_t s = first; s < sizes->samples; s++) {
        sbp_sample_use *used = &feed->used[s];
        if (used->inputs + input > sizes->source_length ||
            used->targets + target > sizes->target_length)
            continue;
        int32_t *labels = sbp_batch_row(batch, SBP_LABELS, s) + used->targets;
        int32_t *decoder = sbp_batch_row(batch, SBP_DECODER_IDS, s) + used->targets;
        used->pairs++;
        put_side(sbp_batch_row(batch, SBP_INPUT_IDS, s) + used->inputs,
                 sbp_batch_row(batch, SBP_MASK, s) + used->inputs, pair.ids, input, used->pairs,
                 feed);
        put_side(labels, sbp_batch_row(batch, SBP_DECODER_MASK, s) + used->targets,
                 pair.ids + pair.input, target, used->pairs, feed);
        decoder[0] = (int32_t)feed->model->t5.decoder_start_token_id;
        memcpy(decoder + 1, labels, (size_t)(target - 1) * sizeof *labels);
        used->inputs += input;
        used->targets += target;
        counts->truncated[SBP_INPUTS] += input < pair.input;
        counts->truncated[SBP_TARGETS] += target < pair.target;
        return true;
    }
    return false;
}
