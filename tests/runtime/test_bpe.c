/* A causal model's tokenizer, on a tiny case. tests/frameworks/ compares it with transformers. */
#include "runtime/data/sources.h"
#include "tests/support/support.h"

enum { VOCABULARY = 16 };

#define MODEL(more)                                                                                \
    "'model': {" more "'vocab': {'<s>': 0, '</s>': 1, '_': 2, 'a': 3, 'b': 4, 'ab': 5, '_ab': 6, " \
    "'aa': 7, '<0xC3>': 8, '<0xA9>': 9}, 'merges': ['a b', ['_', 'ab'], 'a a']}"
#define STEPS                                                                                      \
    "'pre_tokenizer': {'type': 'Metaspace', 'replacement': '_', 'prepend_scheme': 'first'}, "      \
    "'added_tokens': [{'id': 1, 'content': '</s>', 'special': true, 'lstrip': true}], "            \
    "'post_processor': {'type': 'TemplateProcessing', 'single': [{'SpecialToken': {'id': 's'}}], " \
    "'special_tokens': {'s': {'ids': [0]}}}, "
#define TINY STEPS MODEL("'byte_fallback': true, ")
#define SPLIT(regex) "'pre_tokenizer': {'type': 'Split', 'pattern': {'Regex': '" regex "'}}, "
#define TEXT "data.text=corpus.txt; model.eos_token_id=1"

static sbp_tokenizer tokenizer;
static sbp_config *config;
static sbp_run_origin origin;

/* `members` has ' for ". */
static const char *write_json(const char *name, const char *members)
{
    char *text = sbp_print(test_arena(), "{%s}", members);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    return temp_text(name, text);
}

static void free_config(void *opened)
{
    sbp_config_free(opened);
}

static sbp_status open_at(const char *path, const char *settings, int64_t vocabulary)
{
    assert_ok(try_config(
        &config, NULL,
        sbp_print(test_arena(), "model.model_type=llama; data.tokenizer=%s; %s", path, settings)));
    sbp_arena_defer(test_arena(), free_config, config);
    return sbp_tokenizer_open(&tokenizer, test_arena(), config, &origin, vocabulary, 0,
                              &test_error);
}

static sbp_status open_json(const char *members, const char *settings)
{
    return open_at(write_json("lone.json", members), settings, VOCABULARY);
}

static const char *listed(sbp_ids ids)
{
    const char *text = "";
    for (int i = 0; i < ids.count; i++)
        text = sbp_join(test_arena(), text, " ", sbp_print(test_arena(), "%d", ids.at[i]));
    return text;
}

static sbp_encoded encode(sbp_data_kind kind, const char *records)
{
    const sbp_data_rules rules =
        sbp_data_rules_of(test_arena(), config, kind, &tokenizer, VOCABULARY);
    const sbp_text_file file = {
        .path = "records", .bytes = {records, strlen(records)}, .has_records = true};
    sbp_encoded encoded = {.arena = test_arena(),
                           .unknown = SBP_NEW(test_arena(), sbp_unknown_count, 1)};
    sbp_skips skips = {.arena = test_arena()};
    assert_ok(sbp_encode(&encoded, &skips, &rules, &file, 0, file.bytes.size, &test_error));
    return encoded;
}

static void a_document_has_both_ends_and_a_pair_is_one_text(void **state)
{
    (void)state;
    assert_ok(open_json(TINY, TEXT "; data.prefix=b"));
    assert_true(tokenizer.marks_words);
    assert_int_equal(tokenizer.sentinels.count, 0);
    assert_null(tokenizer.files.file[SBP_FILE_TOKENIZER_CONFIG].data);
    assert_string_equal(listed(encode(SBP_DATA_TEXT, "{\"text\": \"ab aaa\u00e9 </s>ab\"}").ids),
                        "0 6 2 7 3 8 9 1 5 1");
    const sbp_encoded pair = encode(SBP_DATA_PAIRS, "{\"input\": \"a\", \"target\": \"ab\"}");
    assert_string_equal(listed(pair.ids), "0 2 4 3 6 1");
    assert_int_equal(pair.pairs.at[0].input, 4);
    assert_int_equal(pair.pairs.at[0].target, 2);
    assert_string_equal(sbp_tokenizer_decode(test_arena(), &tokenizer, 6).data, " ab");
    assert_string_equal(sbp_tokenizer_decode(test_arena(), &tokenizer, 8).data, "\xc3");
    assert_string_equal(sbp_tokenizer_decode(test_arena(), &tokenizer, 15).data, "<15>");
}

static void letters_without_a_token_are_counted_each_time(void **state)
{
    (void)state;
    assert_ok(open_json(STEPS MODEL("'unk_token': 'aa', 'fuse_unk': true, "), TEXT));
    sbp_encoded encoded = encode(SBP_DATA_TEXT, "{\"text\": \"xy xy\"}");
    assert_string_equal(listed(encoded.ids), "0 2 7 2 7 1");
    assert_int_equal(encoded.unknown->unknown_ids, 2);
    assert_int_equal(encoded.unknown->lost_letters, 4);
    assert_ok(open_json(TINY, TEXT));
    encoded = encode(SBP_DATA_TEXT, "{\"text\": \"xy xy\"}");
    assert_string_equal(listed(encoded.ids), "0 2 2 1");
    assert_int_equal(encoded.unknown->lost_letters, 4);
    assert_refused(sbp_tokenizer_encode(&encoded.ids, test_arena(), &tokenizer,
                                        (sbp_bytes){"a\xf0", 2}, &test_error),
                   SBP_ERR_INPUT, "not UTF-8");
}

static void what_is_not_supported_is_named_and_does_not_stop_ids(void **state)
{
    static const char *const cases[][2] = {
        {"'normalizer': {'type': 'Lowercase'}, " MODEL(""), "normalizer \"Lowercase\""},
        {"'pre_tokenizer': {'type': 'Whitespace'}, " MODEL(""), "pre_tokenizer \"Whitespace\""},
        {SPLIT("[a&&b]") MODEL(""), "where it has &&b"},
        {SPLIT("a{1,3}+") MODEL(""), "where it has {1,3}+"},
        {SPLIT("\\\\w") MODEL(""), "where it has \\w"},
        {SPLIT("(a") MODEL(""), "missing closing parenthesis"},
        {"'added_tokens': [{'content': 'a', 'single_word': true}], " MODEL(""), "single_word"},
        {MODEL("'dropout': 0.1, "), "dropout"},
        {MODEL("'end_of_word_suffix': '</w>', "), "end_of_word_suffix"},
        {MODEL("'type': 'Unigram', "), "its model is Unigram"},
        {"'model': {'vocab': {'a': 0}, 'merges': ['a a']}", "merge 1, to \"aa\""},
        {"'model': {'vocab': {'a': -1}, 'merges': []}", "\"a\" has no id"},
        {"'a': 0", "save_pretrained"}};
    (void)state;
    for (int i = 0; i < SBP_COUNT(cases); i++) {
        assert_refused(open_json(cases[i][0], TEXT), SBP_ERR_INPUT, cases[i][1]);
        assert_non_null(strstr(test_error.message, "data.tokens"));
        assert_ok(open_json(cases[i][0], "data.tokens=ids.npy"));
        assert_non_null(tokenizer.files.file[SBP_FILE_TOKENIZER].data);
    }
    assert_ok(open_at("~", "data.tokens=ids.npy", VOCABULARY));
    assert_int_equal(tokenizer.end_id, -1);
}

static void the_vocabulary_must_hold_all_but_special_tokens(void **state)
{
    const char *image = "'added_tokens': [{'content': '<i>', 'special': true}], " MODEL("");
    (void)state;
    assert_refused(open_at(write_json("lone.json", TINY), TEXT, 9), SBP_ERR_INPUT, "to 10 or more");
    assert_ok(open_at(write_json("lone.json", image), TEXT, 10));
    assert_non_null(strstr(tokenizer.warning, "such as <i>, count as plain text"));
    assert_refused(open_at("~", TEXT, 258), SBP_ERR_INPUT, "bytes, has 259 ids");
    assert_ok(open_at("~", TEXT, 259));
    assert_string_equal(listed(encode(SBP_DATA_TEXT, "{\"text\": \"a\"}").ids), "100 1");
}

static void a_resumed_run_keeps_its_tokenizer(void **state)
{
    (void)state;
    assert_ok(open_json(TINY, TEXT));
    const sbp_tokenizer_files own = tokenizer.files;
    origin = (sbp_run_origin){.weights = "run", .own = &own};
    assert_ok(open_json(TINY, TEXT));
    assert_ok(open_at("~", "data.tokens=ids.npy", VOCABULARY));
    assert_string_equal(sbp_tokenizer_decode(test_arena(), &tokenizer, 6).data, "<6>");
    sbp_tokenizer_load_for_decoding(&tokenizer, test_arena(), VOCABULARY);
    assert_string_equal(sbp_tokenizer_decode(test_arena(), &tokenizer, 6).data, " ab");
    assert_refused(open_json("'model': {'vocab': {'a': 0}, 'merges': []}", TEXT), SBP_ERR_INPUT,
                   "another tokenizer");
    assert_refused(open_at("bytes", TEXT, 259), SBP_ERR_INPUT, "another tokenizer");
    origin = (sbp_run_origin){0};
}

static void a_folder_needs_a_tokenizer_json_and_an_end(void **state)
{
    const char *folder = sbp_path_beside(test_arena(), write_json("vocab.json", "'a': 0"), "");
    const char *from = sbp_print(test_arena(), TEXT "; model.from=%s",
                                 write_json("config.json", "'model_type': 'llama'"));
    (void)state;
    assert_refused(open_at(folder, TEXT, VOCABULARY), SBP_ERR_INPUT, "save_pretrained");
    assert_refused(open_at("~", from, 259), SBP_ERR_INPUT, "save_pretrained");
    assert_refused(open_at(temp_text("tokenizer.model", "?"), TEXT, VOCABULARY), SBP_ERR_INPUT,
                   "save_pretrained");
    write_json("tokenizer.json", TINY);
    assert_refused(open_at(folder, "data.text=a.txt", VOCABULARY), SBP_ERR_INPUT,
                   "set model.eos_token_id");
    assert_refused(open_at(folder, "data.text=a.txt; model.eos_token_id=16", VOCABULARY),
                   SBP_ERR_INPUT, "has no id 16");
    write_json("tokenizer_config.json", "'eos_token': {'content': 'aa'}");
    assert_ok(open_at("~", from, VOCABULARY));
    assert_int_equal(tokenizer.end_id, 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_document_has_both_ends_and_a_pair_is_one_text),
        cmocka_unit_test(letters_without_a_token_are_counted_each_time),
        cmocka_unit_test(what_is_not_supported_is_named_and_does_not_stop_ids),
        cmocka_unit_test(the_vocabulary_must_hold_all_but_special_tokens),
        cmocka_unit_test(a_resumed_run_keeps_its_tokenizer),
        cmocka_unit_test(a_folder_needs_a_tokenizer_json_and_an_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
