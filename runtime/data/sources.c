#include "runtime/data/sources.h"

#include <inttypes.h>
#include <math.h>
#include <sys/stat.h>

#include "formats/megatron_ids.h"
#include "runtime/data/shards.h"

enum { MOST_SOURCES = 256, FEWEST_WINDOWS_OF_A_GROUP = 256 };

/* Each source holds a group, and two open files for each lane. */
static const struct {
    int sources;
    sbp_corpus_limits limits;
} tiers[] = {{4, {.group_length = 1 << 21, .lanes = SBP_MOST_LANES, .unpacked_bytes = 16 << 20}},
             {32, {.group_length = 1 << 18, .lanes = 2, .unpacked_bytes = 2 << 20}},
             {MOST_SOURCES, {.group_length = 1 << 17, .lanes = 1, .unpacked_bytes = 1 << 18}}};

static sbp_status check_fields(const sbp_assignment *fields, sbp_data_kind kind, sbp_error *err)
{
    int count = fields->value->kind == SBP_VALUE_LIST ? fields->value->members.count : 1;
    if (kind == SBP_DATA_PAIRS && count != 2)
        return SBP_BAD_INPUT(err, "%s: data.pairs takes two fields, as in [question, answer]",
                             fields->where);
    if (kind == SBP_DATA_TEXT && count != 1)
        return SBP_BAD_INPUT(err,
                             "%s: data.text takes one field; for inputs and their targets, give "
                             "the files as data.pairs",
                             fields->where);
    return SBP_OK;
}

static sbp_status check_keys(const sbp_config *config, const sbp_assignment *data,
                             sbp_data_kind kind, sbp_error *err)
{
    enum { TEXT = 1 << SBP_DATA_TEXT, IDS = 1 << SBP_DATA_IDS, PAIRS = 1 << SBP_DATA_PAIRS };
    const sbp_by_key *given = &config->given;
    const struct {
        const sbp_assignment *given;
        unsigned kinds;
    } rows[] = {{given->fields, TEXT | PAIRS},
                {given->prefix, PAIRS},
                {config->settings.pack ? given->pack : NULL, PAIRS},
                {given->noise_density, TEXT | IDS},
                {given->span_length, TEXT | IDS},
                {given->source_weights, TEXT | IDS | PAIRS},
                {given->temperature, TEXT | IDS | PAIRS}};
    const sbp_assignment *const of_spans[] = {given->noise_density, given->span_length,
                                              given->sentinel, given->sentinel_count};
    for (int k = 0; k < SBP_COUNT(of_spans) && config->family->architecture->is_decoder_only; k++)
        if (of_spans[k])
            return SBP_BAD_INPUT(
                err, "%s: %s is for T5's span corruption; remove it, as with --set %s=~",
                of_spans[k]->where, of_spans[k]->key->name, of_spans[k]->key->name);
    for (int r = 0; r < SBP_COUNT(rows); r++)
        if (rows[r].given && !sbp_has(rows[r].kinds, kind))
            return SBP_BAD_INPUT(err, "%s: %s does not go with %s; remove it, as with --set %s=~",
                                 rows[r].given->where, rows[r].given->key->name, data->key->name,
                                 rows[r].given->key->name);
    if (given->source_weights && given->source_weights->integer != data->integer)
        return SBP_BAD_INPUT(err,
                             "%s: there are %" PRId64 " weights, and %s lists %" PRId64
                             "; give one for each of its entries",
                             given->source_weights->where, given->source_weights->integer,
                             data->key->name, data->integer);
    if (given->temperature && data->integer == 1)
        return SBP_BAD_INPUT(err,
                             "%s: a temperature mixes the entries of %s, and that has one; list "
                             "a path or a pattern for each source",
                             given->temperature->where, data->key->name);
    return given->fields ? check_fields(given->fields, kind, err) : SBP_OK;
}

sbp_status sbp_data_find(const sbp_assignment **out, sbp_data_kind *kind, const sbp_config *config,
                         sbp_error *err)
{
    const sbp_assignment *const given[] = {[SBP_DATA_TEXT] = config->given.text,
                                           [SBP_DATA_IDS] = config->given.tokens,
                                           [SBP_DATA_PAIRS] = config->given.pairs,
                                           [SBP_DATA_BATCH] = config->given.batch_file};
    *out = NULL;
    for (int k = 0; k < SBP_COUNT(given); k++) {
        if (!given[k])
            continue;
        if (*out)
            return SBP_BAD_INPUT(err, "%s: %s and %s are both set; remove one, as with --set %s=~",
                                 given[k]->where, (*out)->key->name, given[k]->key->name,
                                 (*out)->key->name);
        *out = given[k];
        *kind = (sbp_data_kind)k;
    }
    if (*out)
        return check_keys(config, *out, *kind, err);
    return SBP_BAD_INPUT(
        err,
        "%s: there is nothing to train on; set data.text, data.tokens, data.pairs or data.batch",
        config->name);
}

sbp_data_rules sbp_data_rules_of(sbp_arena *arena, const sbp_config *config, sbp_data_kind kind,
                                 const sbp_tokenizer *tokenizer, int64_t vocabulary)
{
    const sbp_assignment *prefix = config->given.prefix;
    const sbp_assignments named = sbp_globs_of(arena, config->given.fields);
    sbp_fields fields = {.count = 1, .name = {"text"}, .refuses_targets = named.count == 0};
    if (kind == SBP_DATA_PAIRS)
        fields = (sbp_fields){.count = 2, .name = {"input", "target"}};
    for (int i = 0; i < named.count; i++)
        fields.name[i] = sbp_print(arena, "%s", named.at[i].text);
    return (sbp_data_rules){.kind = kind,
                            .form = (sbp_corpus_form)config->settings.text_format,
                            .fields = fields,
                            .prefix = sbp_print(arena, "%s", prefix ? prefix->text : ""),
                            .tokenizer = tokenizer,
                            .vocabulary = vocabulary,
                            .max_skipped = config->settings.max_skipped,
                            .max_unknown = config->settings.max_unknown};
}

/* Megatron-LM's two files are one, whether a path names either, both, or their prefix. */
static void add_ids(sbp_paths *paths, sbp_map *seen, const char *path)
{
    sbp_arena *arena = seen->arena;
    const char *ids = sbp_megatron_ids_path(arena, path, ".bin");
    bool is_prefix = !sbp_path_is_taken(path) && sbp_path_is_taken(ids);
    if (!is_prefix && !sbp_path_ends_with(path, ".idx") && strcmp(path, ids) != 0) {
        *SBP_PUSH(arena, *paths) = path;
        return;
    }
    void **first_name = sbp_name_slot(seen, ids);
    if (!*first_name)
        *first_name = (void *)path;
    if (strcmp(*first_name, path) == 0)
        *SBP_PUSH(arena, *paths) = ids;
}

static sbp_status list_paths(sbp_paths *out, sbp_arena *scratch, const sbp_sources_spec *spec,
                             int first, int stop, sbp_error *err)
{
    sbp_map seen = {.arena = scratch};
    for (int i = first; i < stop; i++) {
        const char *path = spec->paths->paths[i];
        if (sbp_path_is_folder(path))
            return SBP_BAD_INPUT(err, "%s is a folder; name its files, as in \"%s/**/*.txt\"", path,
                                 path);
        const sbp_paths files = sbp_assigned_files(scratch, spec->paths, i);
        if (!files.count)
            return SBP_BAD_INPUT(err, "no file matches %s", path);
        for (int f = 0; f < files.count; f++)
            if (spec->rules->kind == SBP_DATA_IDS)
                add_ids(out, &seen, files.at[f]);
            else
                *SBP_PUSH(scratch, *out) = files.at[f];
    }
    return SBP_OK;
}

/* Half a group, from all over the corpus. Streamed text costs more, so of that a quarter. */
static sbp_status try_blocks(sbp_corpus *corpus, int64_t least_ids, sbp_arena *scratch,
                             sbp_error *err)
{
    sbp_part part = corpus->held_out < 1 ? SBP_TRAINING : SBP_HELD_OUT;
    int64_t length = corpus->limits.group_length / 2;
    int64_t tried = sbp_min(length / SBP_BLOCK, corpus->blocks[part]);
    sbp_unknown_count count = {0};
    sbp_encoded encoded = {.arena = scratch, .unknown = &count};
    for (int64_t i = 0; i < tried; i++)
        SBP_TRY(sbp_corpus_read(&encoded, corpus, part, i * corpus->blocks[part] / tried, err));
    if (corpus->is_streamed)
        SBP_TRY(sbp_shards_read(&encoded, &(sbp_shards_position){0},
                                sbp_shards_of(scratch, corpus, part), 0, length / 2, err));
    SBP_TRY(sbp_corpus_check_skips(corpus, err));
    sbp_skips_restart(&corpus->skips);
    if (part == SBP_TRAINING && !corpus->is_streamed && tried == corpus->blocks[part] &&
        encoded.ids.count < least_ids)
        return SBP_BAD_INPUT(err,
                             "the training data has %d tokens, too few for a sample; add some, or "
                             "leave this source out",
                             encoded.ids.count);
    double of_ids = (double)count.unknown_ids / (double)sbp_max(1, count.ids);
    double of_letters = (double)count.lost_letters / (double)sbp_max(1, count.letters);
    double most = corpus->rules->max_unknown;
    if (of_ids > most || of_letters > most)
        return SBP_BAD_INPUT(err,
                             "%.0f%% of the text's tokens, with %.0f%% of its letters, are unknown "
                             "to %s, and data.max_unknown allows %g%%; "
                             "use a tokenizer that knows its script, or raise that key",
                             100 * of_ids, 100 * of_letters, corpus->rules->tokenizer->files.name,
                             100 * most);
    return SBP_OK;
}

static sbp_corpus_limits limits_for(int sources, int64_t window)
{
    int t = 0;
    while (tiers[t].sources < sources)
        t++;
    sbp_corpus_limits limits = tiers[t].limits;
    limits.group_length = sbp_min(tiers[0].limits.group_length,
                                  sbp_max(limits.group_length, FEWEST_WINDOWS_OF_A_GROUP * window));
    return limits;
}

static sbp_status open_source(sbp_source *out, sbp_arena *arena, const sbp_sources_spec *spec,
                              int index, int count, sbp_error *err)
{
    const sbp_assignment *given = spec->paths;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_paths paths = {0};
    sbp_corpus *corpus = out->corpus = SBP_NEW(arena, sbp_corpus, 1);
    *corpus = (sbp_corpus){.rules = spec->rules,
                           .limits = limits_for(count, spec->window),
                           .held_out = spec->held_out};
    if (count > 1)
        out->name = sbp_print(arena, "%s", given->value->members.at[index].value->text);
    SBP_TRY_AT(
        given->where,
        list_paths(&paths, scratch, spec, index, count > 1 ? index + 1 : (int)given->integer, err),
        err);
    SBP_TRY_AT(given->where, sbp_corpus_open(corpus, arena, paths, err), err);
    /* One of several sources may not be drawn for hours. */
    SBP_TRY_AT(out->name,
               try_blocks(corpus, count > 1 ? sbp_max(1, spec->window) : 0, scratch, err), err);
    sbp_arena_free(scratch);
    double size = (double)(corpus->length[SBP_TRAINING] + corpus->length[SBP_HELD_OUT]);
    out->share = (spec->weights ? spec->weights->numbers[index] : 1) *
                 (spec->temperature ? pow(fmax(1, size), 1 / spec->temperature->number[0]) : 1);
    return SBP_OK;
}

sbp_status sbp_sources_open(sbp_sources *out, sbp_arena *arena, const sbp_sources_spec *spec,
                            sbp_error *err)
{
    int count = spec->weights || spec->temperature ? (int)spec->paths->integer : 1;
    double sum = 0;
    *out = (sbp_sources){0};
    if (count > MOST_SOURCES)
        return SBP_BAD_INPUT(err, "%s: a run mixes at most %d sources; join some in a pattern",
                             spec->paths->where, MOST_SOURCES);
    for (int i = 0; i < count; i++) {
        sbp_source *source = SBP_PUSH(arena, *out);
        SBP_TRY(open_source(source, arena, spec, i, count, err));
        sum += source->share;
    }
    for (int i = 0; i < count; i++)
        out->at[i].share /= sum;
    return SBP_OK;
}

static void **slot_of(sbp_map *files, const char *path)
{
    struct stat about = {0};
    stat(path, &about);
    const uint64_t identity[] = {about.st_dev, about.st_ino};
    return sbp_map_slot(files, identity, sizeof identity);
}

const char *sbp_sources_overlap(sbp_arena *scratch, sbp_sources a, sbp_sources b)
{
    sbp_map files = {.arena = scratch};
    for (const sbp_source *s = a.at; s < SBP_END(a); s++)
        for (int f = 0; f < s->corpus->files.count; f++)
            *slot_of(&files, s->corpus->files.at[f].text.path) = &files;
    for (const sbp_source *s = b.at; s < SBP_END(b); s++)
        for (int f = 0; f < s->corpus->files.count; f++)
            if (*slot_of(&files, s->corpus->files.at[f].text.path))
                return s->corpus->files.at[f].text.path;
    return NULL;
}

const char *sbp_sources_describe(sbp_arena *arena, sbp_sources sources)
{
    static const char *const words[] = {
        [SBP_DATA_TEXT] = "text", [SBP_DATA_IDS] = "ids", [SBP_DATA_PAIRS] = "pairs"};
    int64_t files = 0;
    int64_t size_bytes = 0;
    bool is_streamed = false;
    for (const sbp_source *s = sources.at; s < SBP_END(sources); s++) {
        files += s->corpus->files.count;
        size_bytes += s->corpus->size_bytes;
        is_streamed |= s->corpus->is_streamed;
    }
    return sbp_print(arena, "%s file%s of %s, %s bytes%s", sbp_count_text(files).text,
                     files == 1 ? "" : "s", words[sources.at[0].corpus->rules->kind],
                     sbp_count_text(size_bytes).text, is_streamed ? ", streamed" : "");
}
