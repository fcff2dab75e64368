#include "runtime/tokenizer/bpe/pipeline.h"

#include "formats/quantity.h"

enum { MOST_STEPS = 64 };

/* GPT-2's, which a ByteLevel step has built in. */
#define WORDS "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define PUNCTUATION "[\\p{P}$+<=>^`|~]"

typedef sbp_status step_reader(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err);

static void add(sbp_text_steps *steps, sbp_text_step step)
{
    step.text = sbp_print(steps->arena, "%s", step.text ? step.text : "");
    *SBP_PUSH(steps->arena, steps->list) = step;
}

static sbp_status add_matching(sbp_text_steps *steps, sbp_text_step step, const char *pattern,
                               bool is_regex, sbp_error *err)
{
    SBP_TRY(sbp_pattern_compile(&step.pattern, steps->arena, pattern, is_regex, err));
    add(steps, step);
    return SBP_OK;
}

static sbp_status add_with_pattern(sbp_text_steps *steps, sbp_text_step step,
                                   const sbp_value *pattern, sbp_error *err)
{
    bool is_regex = sbp_value_get(pattern, "Regex")->is_string;
    const char *text = sbp_value_get(pattern, is_regex ? "Regex" : "String")->text;
    return *text ? add_matching(steps, step, text, is_regex, err)
                 : SBP_BAD_INPUT(err, "a Split or Replace step has no pattern");
}

static sbp_status read_behavior(sbp_match_behavior *out, const sbp_value *step, sbp_error *err)
{
    static const char *const names[] = {[SBP_MATCH_ISOLATED] = "Isolated",
                                        [SBP_MATCH_REMOVED] = "Removed",
                                        [SBP_MATCH_WITH_PREVIOUS] = "MergedWithPrevious",
                                        [SBP_MATCH_WITH_NEXT] = "MergedWithNext",
                                        [SBP_MATCH_CONTIGUOUS] = "Contiguous"};
    const char *name = sbp_value_get(step, "behavior")->text;
    for (*out = 0; *out <= SBP_MATCH_CONTIGUOUS; ++*out)
        if (!*name || strcmp(name, names[*out]) == 0)
            return SBP_OK;
    return SBP_BAD_INPUT(err, "the behavior %.40s is not supported", name);
}

static sbp_status read_nfc(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    (void)step, (void)err;
    add(&p->normalizer, (sbp_text_step){.kind = SBP_TEXT_COMPOSE});
    return SBP_OK;
}

static sbp_status read_prepend(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    (void)err;
    add(&p->normalizer,
        (sbp_text_step){.kind = SBP_TEXT_PREPEND, .text = sbp_value_get(step, "prepend")->text});
    return SBP_OK;
}

static sbp_status read_replace(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    const sbp_value *pattern = sbp_value_get(step, "pattern");
    const char *content = sbp_value_get(step, "content")->text;
    if (sbp_value_is(pattern, "String", " ") && *content)
        p->space = sbp_print(p->normalizer.arena, "%s", content);
    return add_with_pattern(
        &p->normalizer, (sbp_text_step){.kind = SBP_TEXT_REPLACE, .text = content}, pattern, err);
}

static sbp_status read_split(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    sbp_text_step split = {.kind = SBP_TEXT_SPLIT,
                           .is_inverted = sbp_value_is(step, "invert", "true")};
    SBP_TRY(read_behavior(&split.behavior, step, err));
    return add_with_pattern(&p->pre_tokenizer, split, sbp_value_get(step, "pattern"), err);
}

static sbp_status read_digits(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    return add_matching(&p->pre_tokenizer, (sbp_text_step){.kind = SBP_TEXT_SPLIT},
                        sbp_value_is(step, "individual_digits", "true") ? "\\p{N}" : "\\p{N}+",
                        true, err);
}

static sbp_status read_punctuation(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    sbp_text_step split = {.kind = SBP_TEXT_SPLIT};
    SBP_TRY(read_behavior(&split.behavior, step, err));
    return add_matching(&p->pre_tokenizer, split, PUNCTUATION, true, err);
}

static sbp_status read_byte_level(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    sbp_text_steps *steps = &p->pre_tokenizer;
    if (sbp_value_is(step, "add_prefix_space", "true"))
        add(steps, (sbp_text_step){.kind = SBP_TEXT_PREPEND, .text = " ", .only_if_absent = true});
    if (!sbp_value_is(step, "use_regex", "false"))
        SBP_TRY(add_matching(steps, (sbp_text_step){.kind = SBP_TEXT_SPLIT}, WORDS, true, err));
    add(steps, (sbp_text_step){.kind = SBP_TEXT_SPELL_BYTES});
    return SBP_OK;
}

/* Older files have add_prefix_space in place of the scheme, and always split. */
static sbp_status read_metaspace(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    sbp_text_steps *steps = &p->pre_tokenizer;
    const char *mark = sbp_value_get(step, "replacement")->text;
    if (!*mark)
        return SBP_BAD_INPUT(err, "its Metaspace step has no replacement");
    p->space = sbp_print(steps->arena, "%s", mark);
    SBP_TRY(add_matching(steps, (sbp_text_step){.kind = SBP_TEXT_REPLACE, .text = mark}, " ", false,
                         err));
    if (!sbp_value_is(step, "prepend_scheme", "never") &&
        !sbp_value_is(step, "add_prefix_space", "false"))
        add(steps, (sbp_text_step){.kind = SBP_TEXT_PREPEND,
                                   .text = mark,
                                   .only_if_absent = true,
                                   .only_first = sbp_value_is(step, "prepend_scheme", "first")});
    if (sbp_value_is(step, "split", "false"))
        return SBP_OK;
    return add_matching(steps,
                        (sbp_text_step){.kind = SBP_TEXT_SPLIT, .behavior = SBP_MATCH_WITH_NEXT},
                        mark, false, err);
}

static sbp_status set_start(sbp_bpe_pipeline *p, const sbp_value *id, sbp_error *err)
{
    if (p->start_id >= 0)
        return SBP_BAD_INPUT(err, "its post_processor puts several tokens before a text, which is "
                                  "not supported");
    if (!sbp_integer_parse(&p->start_id, id->text) || p->start_id < 0 ||
        p->start_id >= SBP_MOST_BPE_IDS)
        return SBP_BAD_INPUT(err, "its post_processor has a token without an id");
    return SBP_OK;
}

/* What it puts after a text is passed over: every document gets the end id. */
static sbp_status read_template(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    const sbp_value *single = sbp_value_get(step, "single");
    for (int i = 0; i < single->members.count; i++) {
        const sbp_value *token = sbp_value_get(single->members.at[i].value, "SpecialToken");
        if (token->kind == SBP_VALUE_NULL)
            break;
        const sbp_value *about =
            sbp_value_get(sbp_value_get(step, "special_tokens"), sbp_value_get(token, "id")->text);
        const sbp_value *ids = sbp_value_get(about, "ids");
        if (ids->members.count == 0)
            return set_start(p, ids, err);
        for (int k = 0; k < ids->members.count; k++)
            SBP_TRY(set_start(p, ids->members.at[k].value, err));
    }
    return SBP_OK;
}

static sbp_status read_roberta(sbp_bpe_pipeline *p, const sbp_value *step, sbp_error *err)
{
    const sbp_value *token = sbp_value_get(step, "cls");
    return set_start(p, token->members.count == 2 ? token->members.at[1].value : token, err);
}

typedef struct {
    const char *key, *sequence_key;
    struct {
        const char *name;
        step_reader *read; /* NULL if it changes no id */
    } types[6];
} pipeline_stage;

static const pipeline_stage normalizer = {
    .key = "normalizer",
    .sequence_key = "normalizers",
    .types = {{"NFC", read_nfc}, {"Prepend", read_prepend}, {"Replace", read_replace}}};

static const pipeline_stage pre_tokenizer = {.key = "pre_tokenizer",
                                             .sequence_key = "pretokenizers",
                                             .types = {{"ByteLevel", read_byte_level},
                                                       {"Digits", read_digits},
                                                       {"Metaspace", read_metaspace},
                                                       {"Punctuation", read_punctuation},
                                                       {"Split", read_split}}};

static const pipeline_stage post_processor = {.key = "post_processor",
                                              .sequence_key = "processors",
                                              .types = {{"ByteLevel", NULL},
                                                        {"RobertaProcessing", read_roberta},
                                                        {"TemplateProcessing", read_template}}};

static sbp_status read_step(sbp_bpe_pipeline *p, const pipeline_stage *stage, const sbp_value *step,
                            sbp_error *err)
{
    if (step->kind == SBP_VALUE_NULL)
        return SBP_OK;
    if (p->normalizer.list.count + p->pre_tokenizer.list.count > MOST_STEPS)
        return SBP_BAD_INPUT(err, "it has more than %d steps", MOST_STEPS);
    if (sbp_value_is(step, "type", "Sequence")) {
        const sbp_value *steps = sbp_value_get(step, stage->sequence_key);
        for (int i = 0; i < steps->members.count; i++)
            SBP_TRY(read_step(p, stage, steps->members.at[i].value, err));
        return SBP_OK;
    }
    for (int t = 0; stage->types[t].name; t++)
        if (sbp_value_is(step, "type", stage->types[t].name))
            return stage->types[t].read ? stage->types[t].read(p, step, err) : SBP_OK;
    return SBP_BAD_INPUT(err, "its %s \"%.40s\" is not supported", stage->key,
                         sbp_value_get(step, "type")->text);
}

static sbp_status read_options(sbp_bpe_pipeline *p, const sbp_value *model, sbp_error *err)
{
    static const char *const unsupported[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    const sbp_value *unknown = sbp_value_get(model, "unk_token");
    const char *dropout = sbp_value_get(model, "dropout")->text;
    for (int i = 0; i < SBP_COUNT(unsupported); i++)
        if (*sbp_value_get(model, unsupported[i])->text)
            return SBP_BAD_INPUT(err, "its %s is not supported", unsupported[i]);
    if (dropout[strspn(dropout, "0.")])
        return SBP_BAD_INPUT(err, "its dropout is not supported");
    p->options = (sbp_bpe_options){
        .unknown = unknown->is_string ? sbp_print(p->normalizer.arena, "%s", unknown->text) : NULL,
        .fuses_unknown = sbp_value_is(model, "fuse_unk", "true"),
        .falls_back_on_bytes = sbp_value_is(model, "byte_fallback", "true"),
        .ignores_merges = sbp_value_is(model, "ignore_merges", "true")};
    return SBP_OK;
}

sbp_status sbp_pipeline_read_steps(sbp_bpe_pipeline *pipeline, const sbp_value *root,
                                   sbp_error *err)
{
    SBP_TRY(read_options(pipeline, sbp_value_get(root, "model"), err));
    SBP_TRY(read_step(pipeline, &normalizer, sbp_value_get(root, normalizer.key), err));
    return read_step(pipeline, &pre_tokenizer, sbp_value_get(root, pre_tokenizer.key), err);
}

sbp_status sbp_pipeline_read_start(sbp_bpe_pipeline *pipeline, const sbp_value *root,
                                   sbp_error *err)
{
    return read_step(pipeline, &post_processor, sbp_value_get(root, post_processor.key), err);
}

static bool has_byte_level(const sbp_value *value)
{
    bool has = sbp_value_is(value, "type", "ByteLevel");
    for (int i = 0; i < value->members.count && !has; i++)
        has = has_byte_level(value->members.at[i].value);
    return has;
}

bool sbp_pipeline_is_byte_level(const sbp_value *root)
{
    return has_byte_level(sbp_value_get(root, pre_tokenizer.key)) ||
           has_byte_level(sbp_value_get(root, "decoder"));
}
