#include "runtime/tokenizer/bpe/classes.h"

#include "runtime/tokenizer/bpe/pipeline.h"

/* In the steps, these stand for what the config sets. */
#define PREFIX_SPACE "@prefix_space"
#define SCHEME "@scheme"

#define NFC "'normalizer': {'type': 'NFC'}, "
#define BYTE_LEVEL "{'type': 'ByteLevel', 'add_prefix_space': " PREFIX_SPACE
/* \u0027 is the apostrophe. */
#define QWEN(letters)                                                                              \
    "{" NFC "'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [{'type': 'Split', "           \
    "'pattern': {'Regex': '\\u0027(?i:s|t|re|ve|m|ll|d)|[^\\\\r\\\\n\\\\p{L}\\\\p{N}]?[" letters   \
    "]+|\\\\p{N}| ?[^\\\\s" letters "\\\\p{N}]+[\\\\r\\\\n]*|\\\\s*[\\\\r\\\\n]+|"                 \
    "\\\\s+(?!\\\\S)|\\\\s+'}}, " BYTE_LEVEL ", 'use_regex': false}]}}"
#define END_OF_TEXT "'eos_token': '<|endoftext|>', 'unk_token': '<|endoftext|>'"

typedef struct {
    const char *name;
    const char *steps, *defaults; /* JSON, with ' for " */
    const char *model_types;      /* whose class it is unless the config names one */
    const char *forced_types;     /* and whatever that names */
    bool is_byte_level, drops_post_processor;
} tokenizer_class;

/* Of transformers 5.27. The first runs the file's own steps, as do all that are not here. */
static const tokenizer_class classes[] = {
    {.name = "TokenizersBackend",
     .forced_types = " mistral mixtral phi3 olmo2 granite nemotron glm4_moe "},
    {.name = "GPT2Tokenizer",
     .steps = "{'pre_tokenizer': " BYTE_LEVEL "}}",
     .defaults = "{" END_OF_TEXT ", 'bos_token': '<|endoftext|>'}",
     .model_types = " gpt2 opt ",
     .is_byte_level = true},
    {.name = "GPTNeoXTokenizer",
     .steps = "{" NFC "'pre_tokenizer': " BYTE_LEVEL "}}",
     .defaults = "{" END_OF_TEXT ", 'bos_token': '<|endoftext|>', 'pad_token': '<|padding|>'}",
     .model_types = " gpt_neox ",
     .is_byte_level = true,
     .drops_post_processor = true},
    {.name = "Qwen2Tokenizer",
     .steps = QWEN("\\\\p{L}"),
     .defaults = "{" END_OF_TEXT ", 'pad_token': '<|endoftext|>'}",
     .model_types = " qwen3 qwen2_moe qwen3_moe qwen2_vl qwen2_5_vl qwen3_vl ",
     .forced_types = " qwen2 ",
     .is_byte_level = true},
    {.name = "Qwen3_5Tokenizer",
     .steps = QWEN("\\\\p{L}\\\\p{M}"),
     .defaults = "{" END_OF_TEXT ", 'pad_token': '<|endoftext|>'}",
     .forced_types = " qwen3_5 qwen3_5_moe ",
     .is_byte_level = true},
    {.name = "LlamaTokenizer",
     .steps = "{'pre_tokenizer': {'type': 'Metaspace', 'replacement': '" SBP_WORD_MARK "', "
              "'prepend_scheme': " SCHEME ", 'split': false}, 'model': {'byte_fallback': true}}",
     .defaults = "{'bos_token': '<s>', 'eos_token': '</s>', 'unk_token': '<unk>'}"},
    {.name = "GemmaTokenizer",
     .steps = "{'normalizer': {'type': 'Replace', 'pattern': {'String': ' '}, "
              "'content': '" SBP_WORD_MARK "'}, "
              "'model': {'byte_fallback': true, 'fuse_unk': true, 'unk_token': '<unk>'}}",
     .defaults = "{'bos_token': '<bos>', 'eos_token': '<eos>', 'unk_token': '<unk>', "
                 "'pad_token': '<pad>', 'mask_token': '<mask>'}",
     .model_types = " gemma2 gemma3 "},
};

static const tokenizer_class *choose(sbp_arena *arena, const sbp_value *config,
                                     const char *model_type)
{
    const char *named = sbp_value_get(config, "tokenizer_class")->text;
    const char *spaced = sbp_print(arena, " %s ", model_type);
    const tokenizer_class *chosen = &classes[0];
    for (const tokenizer_class *c = classes; c < classes + SBP_COUNT(classes); c++) {
        if (c->forced_types && strstr(c->forced_types, spaced))
            return c;
        if (strcmp(named, c->name) == 0 ||
            strcmp(named, sbp_print(arena, "%sFast", c->name)) == 0 ||
            (!*named && c->model_types && strstr(c->model_types, spaced)))
            chosen = c;
    }
    return chosen;
}

static const char *fill_in(sbp_arena *arena, const char *text, const char *name, const char *value)
{
    const char *at = strstr(text, name);
    return at ? sbp_print(arena, "%.*s%s%s", (int)(at - text), text, value, at + strlen(name))
              : text;
}

static sbp_status parse_built_in(const sbp_value **out, sbp_arena *arena, const char *text,
                                 const sbp_value *config, sbp_error *err)
{
    const char *scheme = sbp_value_is(config, "legacy", "true") ? "'always'" : "'first'";
    text = fill_in(arena, text, PREFIX_SPACE,
                   sbp_value_is(config, "add_prefix_space", "true") ? "true" : "false");
    text = fill_in(arena, text, SCHEME,
                   sbp_value_is(config, "add_prefix_space", "false") ? "'never'" : scheme);
    char *json = sbp_print(arena, "%s", text);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    return sbp_json_parse(out, arena, (sbp_bytes){json, strlen(json)}, "a class", err);
}

static sbp_status parse(const sbp_value **out, sbp_arena *arena, const sbp_bytes file[SBP_FILES],
                        sbp_checkpoint_file which, sbp_error *err)
{
    return sbp_json_parse(out, arena, file[which].data ? file[which] : (sbp_bytes){"null", 4},
                          sbp_file_names[which], err);
}

sbp_status sbp_bpe_source_read(sbp_bpe_source *out, sbp_arena *arena,
                               const sbp_bytes file[SBP_FILES], const char *model_type,
                               sbp_error *err)
{
    static const sbp_value absent = {.text = ""};
    *out = (sbp_bpe_source){.defaults = &absent};
    SBP_TRY(parse(&out->root, arena, file, SBP_FILE_TOKENIZER, err));
    SBP_TRY(parse(&out->config, arena, file, SBP_FILE_TOKENIZER_CONFIG, err));
    SBP_TRY(parse(&out->map, arena, file, SBP_FILE_SPECIAL_TOKENS, err));
    SBP_TRY(parse(&out->listed, arena, file, SBP_FILE_ADDED_TOKENS, err));
    out->steps = out->root;
    const tokenizer_class *class = choose(arena, out->config, model_type);
    if (!class->steps)
        return SBP_OK;
    /* With the other kind of vocabulary, a class loses every space. transformers sees that only for
     * Llama's, which DeepSeek's files name. */
    if (class->is_byte_level != sbp_pipeline_is_byte_level(out->root)) {
        out->unsuited_class = strcmp(class->name, "LlamaTokenizer") != 0 ? class->name : NULL;
        return SBP_OK;
    }
    out->drops_post_processor = class->drops_post_processor;
    SBP_TRY(parse_built_in(&out->defaults, arena, class->defaults, out->config, err));
    return parse_built_in(&out->steps, arena, class->steps, out->config, err);
}
