#include "runtime/data/feed.h"

#include <inttypes.h>

static sbp_status check_spans(const sbp_feed *feed, const sbp_config *config, sbp_error *err)
{
    const sbp_t5_spans *spans = &feed->spans;
    if (spans->spans == 0)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " tokens are too few to hide a span in; raise "
                             "train.sequence_length, or data.noise_density",
                             SBP_WHERE(config, sequence_length), feed->sizes.source_length);
    if (spans->raw - spans->hidden < spans->spans)
        return SBP_BAD_INPUT(err,
                             "%s: %" PRId64 " spans leave too few tokens to stand between them; "
                             "lower data.noise_density, or raise data.span_length",
                             SBP_WHERE(config, noise_density), spans->spans);
    if (feed->sizes.target_length < spans->targets)
        return SBP_BAD_INPUT(err,
                             "%s: span corruption gives %" PRId64
                             " targets; set train.target_length to that or more, or remove it",
                             SBP_WHERE(config, target_length), spans->targets);
    return SBP_OK;
}

static const char *describe(const sbp_feed *feed, const sbp_feed_spec *spec, bool has_own_files)
{
    sbp_arena *arena = feed->arena;
    sbp_part read = spec->evaluates ? SBP_HELD_OUT : SBP_TRAINING;
    const sbp_sources sources = feed->mixture[read].sources;
    const char *text = sbp_sources_describe(arena, sources);
    const sbp_corpus *first = sources.at[0].corpus;
    if (spec->evaluates && first->files.count)
        text = sbp_print(arena, "%s (%s%s)", text, first->files.at[0].text.path,
                         first->files.count > 1 || sources.count > 1 ? ", ..." : "");
    if (spec->evaluates && first->held_out < 1)
        text = sbp_print(arena, "the held-out part of %s", text);
    if (feed->kind != SBP_DATA_IDS)
        text = sbp_print(arena, "%s; tokenizer: %s", text, feed->tokenizer.files.name);
    if (*feed->rules.prefix)
        text = sbp_print(arena, "%s; prefix: \"%s\"", text, feed->rules.prefix);
    if (has_own_files && spec->evaluates)
        text = sbp_print(arena, "data.validation, %s", text);
    else if (has_own_files)
        text = sbp_print(arena, "%s; validation: %s", text,
                         sbp_sources_describe(arena, feed->mixture[SBP_HELD_OUT].sources));
    for (const sbp_source *s = sources.at; s < SBP_END(sources) && s->name && !spec->evaluates; s++)
        text = sbp_print(arena, "%s\n  %6.2f%% of the examples from %s", text, 100 * s->share,
                         s->name);
    return text;
}

static sbp_status open_sources(sbp_feed *feed, sbp_warnings *warnings, const sbp_feed_spec *spec,
                               const sbp_assignment *paths, sbp_error *err)
{
    const sbp_config *config = spec->config;
    const sbp_assignment *validation = config->given.validation;
    bool has_own_files = validation && validation->paths;
    double share = config->settings.validation;
    const sbp_sources_spec all = {.rules = &feed->rules,
                                  .paths = paths,
                                  .held_out = spec->evaluates && share == 0 ? 1 : share,
                                  .window = feed->spans.raw,
                                  .weights = config->given.source_weights,
                                  .temperature = config->given.temperature};
    const sbp_sources_spec own = {
        .rules = &feed->rules, .paths = validation, .held_out = 1, .window = feed->spans.raw};
    sbp_sources sources[SBP_PARTS] = {0};
    if (!has_own_files || !spec->evaluates)
        SBP_TRY(sbp_sources_open(&sources[SBP_TRAINING], feed->arena, &all, err));
    else if (paths->is_flag && !validation->is_flag)
        sbp_warn_ignored(
            warnings, paths,
            "the config's data.validation is evaluated; for other files, set that key");
    sources[SBP_HELD_OUT] = sources[SBP_TRAINING];
    if (has_own_files) {
        SBP_TRY(sbp_sources_open(&sources[SBP_HELD_OUT], feed->arena, &own, err));
        sbp_arena *scratch = sbp_arena_child(feed->arena);
        const char *both =
            sbp_sources_overlap(scratch, sources[SBP_HELD_OUT], sources[SBP_TRAINING]);
        if (both)
            sbp_warn(warnings,
                     "%s is trained on and validated on, so that loss will be too good; leave it "
                     "out of %s",
                     both, paths->key->name);
        sbp_arena_free(scratch);
    }
    feed->held_out = sbp_arena_child(feed->arena);
    for (sbp_part part = 0; part < SBP_PARTS; part++) {
        bool is_training = part == SBP_TRAINING;
        const sbp_shuffle like = {.arena = is_training ? feed->arena : feed->held_out,
                                  .part = part,
                                  .length = feed->spans.raw,
                                  .seed = is_training ? (uint64_t)config->settings.seed : 0};
        feed->mixture[part] = sbp_mixture_of(sources[part], like, feed->tokenizer.sentinels.first);
    }
    feed->description = describe(feed, spec, has_own_files);
    return SBP_OK;
}

static sbp_status open_fixed(sbp_feed *feed, const sbp_feed_spec *spec, const sbp_assignment *path,
                             sbp_error *err)
{
    if (feed->has_held_out)
        return SBP_BAD_INPUT(err, "%s: data.batch has nothing to hold out; remove data.validation",
                             SBP_WHERE(spec->config, validation));
    if (spec->origin) {
        SBP_TRY(sbp_tokenizer_open(&feed->tokenizer, feed->arena, spec->config, spec->origin,
                                   feed->model->facts.vocabulary, 0, err));
        feed->description =
            sbp_print(feed->arena, "one fixed batch of %" PRId64 " samples", feed->sizes.samples);
    }
    return sbp_error_at(
        path->where, sbp_batch_read(&feed->batch, feed->arena, path->text, feed->model, err), err);
}

/* Weights that were tuned with a prefix expect it. */
static void inherit_prefix(sbp_feed *feed, const char *weights)
{
    sbp_arena *scratch = sbp_arena_child(feed->arena);
    const char *checkpoint = sbp_folder_checkpoint_of(scratch, weights);
    sbp_training_state state;
    if (checkpoint && sbp_training_state_read(&state, scratch,
                                              sbp_folder_file(scratch, checkpoint, SBP_FILE_STATE),
                                              NULL) == SBP_OK) {
        const char *prefix = sbp_recorded_find(&state.settings, "data.prefix");
        feed->rules.prefix =
            strcmp(prefix, SBP_NOT_SET) != 0 ? sbp_print(feed->arena, "%s", prefix) : "";
    }
    sbp_arena_free(scratch);
}

sbp_status sbp_feed_open(sbp_feed *out, sbp_arena *arena, sbp_warnings *warnings,
                         const sbp_feed_spec *spec, sbp_error *err)
{
    const sbp_config *config = spec->config;
    const sbp_settings *settings = &config->settings;
    const sbp_assignment *validation = config->given.validation;
    const sbp_assignment *paths = NULL;
    *out = (sbp_feed){.arena = sbp_arena_apart(arena),
                      .has_held_out = validation && (validation->paths || settings->validation > 0),
                      .packs = settings->pack,
                      .model = spec->model,
                      .sizes = spec->sizes,
                      .description = ""};
    bool is_causal = sbp_model_is_causal(spec->model);
    out->kind = SBP_DATA_GIVEN;
    if (!spec->model->family)
        return SBP_OK;
    SBP_TRY(sbp_data_find(&paths, &out->kind, config, err));
    if (out->kind == SBP_DATA_BATCH)
        return open_fixed(out, spec, paths, err);
    if (out->packs && is_causal && spec->model->family->architecture->positions_key)
        return SBP_BAD_INPUT(
            err, "%s: %s learns its positions, so each pair must begin a sample; remove data.pack",
            SBP_WHERE(config, pack), spec->model->type);
    if (out->kind != SBP_DATA_PAIRS)
        out->spans = is_causal ? (sbp_t5_spans){.raw = spec->sizes.source_length + 1}
                               : sbp_t5_spans_for(spec->sizes.source_length,
                                                  settings->noise_density, settings->span_length);
    out->batch = sbp_batch_new(out->arena, &spec->sizes);
    if (!spec->origin)
        return SBP_OK;
    int64_t vocabulary = out->model->facts.vocabulary;
    out->used = SBP_NEW(out->arena, sbp_sample_use, spec->sizes.samples);
    if (!is_causal)
        SBP_TRY(sbp_batch_check_tokens(&out->model->t5, err));
    if (!is_causal && out->kind != SBP_DATA_PAIRS)
        SBP_TRY(check_spans(out, config, err));
    SBP_TRY(sbp_tokenizer_open(&out->tokenizer, out->arena, config, spec->origin, vocabulary,
                               out->spans.spans, err));
    out->rules = sbp_data_rules_of(out->arena, config, out->kind, &out->tokenizer, vocabulary);
    if (spec->evaluates && out->kind == SBP_DATA_PAIRS && !config->given.prefix &&
        spec->origin->weights)
        inherit_prefix(out, spec->origin->weights);
    return open_sources(out, warnings, spec, paths, err);
}

int64_t sbp_feed_pass_on_skips(sbp_warnings *warnings, sbp_feed *feed)
{
    int64_t count = 0;
    for (sbp_part part = 0; part < SBP_PARTS; part++) {
        const sbp_sources sources = feed->mixture[part].sources;
        if (part == SBP_HELD_OUT && sources.at == feed->mixture[SBP_TRAINING].sources.at)
            break;
        for (const sbp_source *s = sources.at; s < SBP_END(sources); s++) {
            sbp_skips *skips = &s->corpus->skips;
            for (int i = 0; i < skips->news.count; i++)
                sbp_warn(warnings, "%s", skips->news.at[i]);
            skips->news.count = 0;
            count += skips->count;
        }
    }
    return count;
}

/* False if the batch is full. A packed one never has all the pairs of its one source twice: it ends
 * where it would start on them again. */
static bool add_example(sbp_batch *batch, sbp_batch_counts *counts, const sbp_feed *feed,
                        const sbp_mixture *mixture, sbp_example example, int64_t *epochs_begun)
{
    const sbp_position *at = &mixture->stream[mixture->next].at;
    if (feed->kind != SBP_DATA_PAIRS) {
        sbp_batch_add_window(batch, feed, counts->examples, example);
        return true;
    }
    *epochs_begun += at->group == 0 && at->window == 0;
    if (feed->packs && mixture->sources.count == 1 && *epochs_begun > 1)
        return false;
    return sbp_batch_add_pair(batch, counts, feed, feed->packs ? 0 : counts->examples, example);
}

static sbp_status refuse_empty(const sbp_feed *feed, sbp_error *err)
{
    const sbp_shuffle *stream = feed->mixture[SBP_HELD_OUT].stream;
    const char *advice = stream->corpus->held_out < 1 ? "raise data.validation" : "add some";
    if (feed->kind == SBP_DATA_PAIRS)
        return SBP_BAD_INPUT(err, "the held-out data has no pairs; %s", advice);
    return SBP_BAD_INPUT(err,
                         "the held-out data has %d tokens, and one sample takes %" PRId64
                         "; %s, or lower train.sequence_length",
                         stream->group.ids.count, stream->length, advice);
}

static void tell_of_epoch(sbp_warnings *news, const sbp_mixture *mixture, const sbp_shuffle *stream)
{
    const char *name = mixture->sources.at[mixture->next].name;
    sbp_warn(news, "epoch %" PRId64 "%s%s begins", stream->at.epoch + 1, name ? " of " : "",
             name ? name : "");
}

sbp_status sbp_feed_next(sbp_batch *batch, sbp_batch_notes *notes, sbp_feed *feed, sbp_part part,
                         sbp_error *err)
{
    enum { MOST_NEWS = 8 }; /* a tiny source may begin many epochs in one batch */
    sbp_mixture *mixture = &feed->mixture[part];
    sbp_batch_counts *counts = &notes->counts;
    int64_t epochs_begun = 0;
    *counts = (sbp_batch_counts){0};
    sbp_batch_clear(batch, feed);
    for (; feed->packs || counts->examples < feed->sizes.samples; counts->examples++) {
        sbp_example example;
        SBP_TRY(sbp_mixture_peek(&example, mixture, err));
        if (!example.ids || !add_example(batch, counts, feed, mixture, example, &epochs_begun))
            break;
        const sbp_shuffle *begun = sbp_mixture_pass(mixture);
        if (begun && notes->news.lines.count < MOST_NEWS)
            tell_of_epoch(&notes->news, mixture, begun);
    }
    if (mixture->taken == 0)
        return refuse_empty(feed, err);
    counts->epochs = sbp_mixture_epochs(mixture);
    counts->skipped_lines = sbp_feed_pass_on_skips(&notes->warnings, feed);
    sbp_batch_count_labels(batch);
    if (feed->kind != SBP_DATA_PAIRS && !sbp_model_is_causal(feed->model))
        sbp_batch_shift_labels(batch, &feed->model->t5);
    return SBP_OK;
}

static sbp_data_place fixed_place(const sbp_feed *feed)
{
    return sbp_fixed_place(sbp_batch_bytes(&feed->batch), feed->tokenizer.sentinels.first);
}

void sbp_feed_place(sbp_training_state *state, sbp_arena *arena, const sbp_feed *feed,
                    const sbp_position *at)
{
    const sbp_mixture *mixture = &feed->mixture[SBP_TRAINING];
    if (feed->kind >= SBP_DATA_BATCH)
        *SBP_PUSH(arena, state->sources) = fixed_place(feed);
    for (int s = 0; s < mixture->sources.count; s++)
        *SBP_PUSH(arena, state->sources) = sbp_mixture_place(mixture, s, at[s]);
}

sbp_status sbp_feed_seek(sbp_feed *feed, sbp_warnings *warnings, const sbp_training_state *saved,
                         sbp_error *err)
{
    if (feed->kind < SBP_DATA_BATCH)
        return sbp_mixture_seek(&feed->mixture[SBP_TRAINING], warnings, saved, err);
    const sbp_data_place own = fixed_place(feed);
    if (!sbp_places_have_same_data(saved->sources.at, &own))
        sbp_warn(warnings, "data.batch is not the data of the checkpoint's run");
    return SBP_OK;
}
