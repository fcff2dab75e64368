/* How batches get from rank 0's feed to every rank's executor. */
#include <inttypes.h>

#include "runtime/trainer.h"

static void copy_batch(sbp_batch *to, const sbp_batch *from)
{
    memcpy(to->input[0].values, from->input[0].values, to->size_bytes);
}

/* They are always the same, so they are read once. A fault in them shows now, and not after hours.
 */
static sbp_status read_held_out(sbp_trainer *t, int64_t most_samples, sbp_error *err)
{
    sbp_feed *feed = &t->feed;
    int64_t examples = 0;
    int64_t truncated = 0;
    for (int64_t samples = 0; samples < most_samples; samples += feed->sizes.samples) {
        sbp_batch batch = sbp_batch_new(t->arena, &feed->sizes);
        sbp_batch_notes notes = {.warnings = sbp_warnings_in(t->arena)};
        SBP_TRY(sbp_feed_next(&batch, &notes, feed, SBP_HELD_OUT, err));
        sbp_warn_of_all(&t->plan->warnings, notes.warnings.lines);
        if (!notes.counts.examples)
            break;
        examples += notes.counts.examples;
        truncated += notes.counts.truncated[SBP_INPUTS] + notes.counts.truncated[SBP_TARGETS];
        *SBP_PUSH(t->arena, t->held_out) = batch;
    }
    sbp_example next;
    SBP_TRY(sbp_mixture_peek(&next, &feed->mixture[SBP_HELD_OUT], err));
    feed->description =
        sbp_print(t->arena, "%s\n  validating on %s%" PRId64 " held-out example%s%s",
                  feed->description, next.ids ? "" : "all ", examples, examples == 1 ? "" : "s",
                  next.ids ? "; train.validation_samples takes more" : "");
    if (truncated)
        sbp_warn(&t->plan->warnings,
                 "%" PRId64 " of the validation's inputs and targets are truncated", truncated);
    t->validation_batches = t->held_out.count;
    sbp_arena_free(feed->held_out);
    feed->mixture[SBP_HELD_OUT].stream = NULL;
    return SBP_OK;
}

static sbp_status start(sbp_trainer *t, int64_t validation_samples, sbp_error *err)
{
    sbp_feed *feed = &t->feed;
    const sbp_mixture *training = &feed->mixture[SBP_TRAINING];
    int64_t batches = t->evaluates ? INT64_MAX : t->last_step - t->steps_done;
    sbp_feed_pass_on_skips(&t->plan->warnings, feed);
    t->read_to = SBP_NEW(t->arena, sbp_position, training->sources.count);
    for (int s = 0; s < training->sources.count; s++)
        t->read_to[s] = training->stream[s].at;
    if (feed->kind >= SBP_DATA_BATCH || batches <= 0)
        return SBP_OK;
    if (feed->has_held_out && !t->evaluates)
        SBP_TRY(read_held_out(t, validation_samples, err));
    return sbp_prefetch_start(&t->prefetch, feed, t->evaluates ? SBP_HELD_OUT : SBP_TRAINING,
                              batches, err);
}

sbp_status sbp_input_start(sbp_trainer *t, int64_t validation_samples, sbp_error *err)
{
    sbp_comm *comm = t->executor.comm;
    sbp_status status;
    SBP_GUARD(status, t->arena, err, comm->rank == 0 ? start(t, validation_samples, err) : SBP_OK);
    SBP_TRY(sbp_comm_agree(comm, status, err));
    return sbp_comm_broadcast(comm, &t->validation_batches, sizeof t->validation_batches, err);
}

static void warn_of_truncation(sbp_trainer *t, const sbp_batch_counts *counts)
{
    static const char *const words[SBP_SIDES][2] = {{"inputs", "train.sequence_length"},
                                                    {"targets", "train.target_length"}};
    const int64_t length[SBP_SIDES] = {t->feed.sizes.source_length, t->feed.sizes.target_length};
    for (int side = 0; side < SBP_SIDES; side++)
        if (counts->truncated[side] && !t->truncated[side] && sbp_model_is_causal(t->feed.model))
            sbp_warn(&t->plan->warnings,
                     "%s are truncated where a pair has over %" PRId64
                     " tokens, and counted; train.sequence_length sets that",
                     words[side][0], length[SBP_INPUTS] + 1);
        else if (counts->truncated[side] && !t->truncated[side])
            sbp_warn(&t->plan->warnings,
                     "%s of over %" PRId64 " tokens are truncated, and counted; %s sets that",
                     words[side][0], length[side], words[side][1]);
}

static sbp_status take(sbp_trainer *t, sbp_error *err)
{
    const sbp_prefetched *read = NULL;
    t->news = "";
    SBP_TRY(sbp_prefetch_take(&read, t->prefetch, err));
    sbp_warn_of_all(&t->plan->warnings, read->notes.warnings.lines);
    warn_of_truncation(t, &read->notes.counts);
    copy_batch(&t->feed.batch, &read->batch);
    t->counts = read->notes.counts;
    t->news = read->notes.news.text;
    for (int s = 0; !t->evaluates && s < t->feed.mixture[SBP_TRAINING].sources.count; s++)
        t->read_to[s] = read->at[s];
    return SBP_OK;
}

static sbp_status share_batch(sbp_trainer *t, sbp_error *err)
{
    return sbp_comm_broadcast(t->executor.comm, t->feed.batch.input[0].values,
                              t->feed.batch.size_bytes, err);
}

/* Without padding. A causal model's labels are its inputs again. */
static int64_t count_tokens(const sbp_feed *feed)
{
    const sbp_input *mask = &feed->batch.input[SBP_MASK];
    if (feed->kind == SBP_DATA_GIVEN)
        return feed->sizes.samples * feed->sizes.source_length;
    int64_t count =
        sbp_model_is_causal(feed->model) ? 0 : *feed->batch.input[SBP_LABEL_COUNT].values;
    for (int64_t i = sbp_shape_elements(&mask->shape) - 1; i >= 0; i--)
        count += mask->values[i] != 0;
    return count;
}

sbp_status sbp_input_next(sbp_trainer *t, sbp_error *err)
{
    sbp_comm *comm = t->executor.comm;
    if (t->feed.kind == SBP_DATA_GIVEN) {
        SBP_TRY(sbp_inputs_check_given(t, err));
        t->counts = (sbp_batch_counts){.examples = t->feed.sizes.samples};
    } else if (t->feed.kind == SBP_DATA_BATCH) {
        t->counts = (sbp_batch_counts){.examples = t->feed.sizes.samples,
                                       .epochs = (double)t->steps_done + 1};
    } else {
        sbp_status status;
        SBP_GUARD(status, t->arena, err, comm->rank == 0 ? take(t, err) : SBP_OK);
        SBP_TRY(sbp_comm_agree(comm, status, err));
        SBP_TRY(sbp_comm_broadcast(comm, &t->counts, sizeof t->counts, err));
        SBP_TRY(share_batch(t, err));
    }
    t->examples += t->counts.examples;
    t->tokens += count_tokens(&t->feed);
    for (int side = 0; side < SBP_SIDES; side++)
        t->truncated[side] += t->counts.truncated[side];
    return SBP_OK;
}

sbp_status sbp_input_held_out(sbp_trainer *t, int64_t batch, sbp_error *err)
{
    if (t->executor.comm->rank == 0)
        copy_batch(&t->feed.batch, &t->held_out.at[batch]);
    return share_batch(t, err);
}
