/* From files to batches. */
#include <string.h>
#include <zlib.h>

#include "libsbp/base/random.h"
#include "runtime/data/feed.h"
#include "tests/support/support.h"

enum { SENTINEL = 999999, END = 1, FIRST_ID = 2 };

static sbp_status next_batch(sbp_feed *feed)
{
    sbp_batch_notes notes = {.warnings = sbp_warnings_in(test_arena()),
                             .news = sbp_warnings_in(test_arena())};
    return sbp_feed_next(&feed->batch, &notes, feed, SBP_TRAINING, &test_error);
}

static sbp_shuffle *training(sbp_feed *feed)
{
    return feed->mixture[SBP_TRAINING].stream;
}

static sbp_status try_feed(sbp_feed **out, const char *settings, int64_t samples, int64_t length)
{
    sbp_config *config = NULL;
    sbp_model *model = SBP_NEW(test_arena(), sbp_model, 1);
    model->family = sbp_family_find("t5");
    model->facts.vocabulary = model->t5.vocab_size = SENTINEL + 1;
    *out = SBP_NEW(test_arena(), sbp_feed, 1);
    assert_ok(try_config(&config, NULL, settings));
    config->family = model->family;
    sbp_warnings warnings = sbp_warnings_in(test_arena());
    const sbp_feed_spec spec = {
        .config = config,
        .model = model,
        .sizes = {.samples = samples,
                  .source_length = length,
                  .target_length = sbp_t5_spans_for(length, 0.15, 3).targets + 2},
        .origin = &(sbp_run_origin){0}};
    sbp_status status = sbp_feed_open(*out, test_arena(), &warnings, &spec, &test_error);
    sbp_config_free(config);
    return status == SBP_OK ? next_batch(*out) : status;
}

static const char *npy_file(const char *name, const char *header, const void *data, size_t size)
{
    enum { HEADER = 128 };
    char *bytes = sbp_alloc(test_arena(), HEADER + size + 1, 1);
    snprintf(bytes, HEADER + 1, "\x93NUMPY\x01.%c.%-117s\n", HEADER - 10, header);
    bytes[7] = bytes[9] = 0;
    memcpy(bytes + HEADER, data, size);
    return temp_file(name, bytes, HEADER + size);
}

/* Its ids count up, and wrap around below the sentinels. */
static sbp_feed *counting_feed(int count, const char *more, int64_t samples, int64_t length)
{
    int32_t *ids = SBP_NEW(test_arena(), int32_t, count);
    for (int i = 0; i < count; i++)
        ids[i] = FIRST_ID + i % 900000;
    const char *path = npy_file(
        sbp_print(test_arena(), "%d.npy", count),
        sbp_print(test_arena(), "{'descr': '<i4', 'fortran_order': False, 'shape': (%d,)}", count),
        ids, (size_t)count * sizeof *ids);
    sbp_feed *feed = NULL;
    assert_ok(try_feed(
        &feed,
        sbp_print(test_arena(), "data={tokens: '%s', sentinel: %d}; %s", path, SENTINEL, more),
        samples, length));
    return feed;
}

static void inputs_and_targets_weave_back_into_the_raw_tokens(void **state)
{
    (void)state;
    enum { SAMPLES = 64 };
    const sbp_feed *feed = counting_feed(50000, "", SAMPLES, 512);
    int single = 0;
    for (int64_t s = 0; s < SAMPLES; s++) {
        const int32_t *input = feed->batch.input[SBP_INPUT_IDS].values + s * 512;
        const int32_t *labels = feed->batch.input[SBP_LABELS].values + s * 116;
        const int32_t *decoder = feed->batch.input[SBP_DECODER_IDS].values + s * 116;
        const int32_t *target = labels;
        int32_t next = input[0];
        int32_t sentinel = SENTINEL;
        for (int i = 0; i < 511; i++) {
            if (input[i] != sentinel) {
                assert_int_equal(input[i], next++);
                continue;
            }
            assert_int_equal(*target++, sentinel--);
            assert_true(*target == next && input[i + 1] != sentinel); /* no run is empty */
            single += target[1] != next + 1;
            for (; *target == next; target++)
                next++;
        }
        assert_int_equal(next - input[0], 568);
        assert_int_equal(SENTINEL - sentinel, 28);
        assert_true(input[511] == END && target == labels + 113 && *target == END);
        assert_true(labels[114] == -100 && decoder[0] == 0 && decoder[114] == END &&
                    decoder[115] == 0);
    }
    assert_int_equal(*feed->batch.input[SBP_LABEL_COUNT].values, SAMPLES * 114);
    assert_in_range(single, 500, 650); /* 27 of 84 gaps are cuts, so that share of 1,792 spans */
}

static void an_epoch_has_each_training_token_at_most_once_and_nearly_all(void **state)
{
    (void)state;
    enum { COUNT = 800000, HELD_FROM = 720000 };
    sbp_feed *feed = counting_feed(COUNT, "data.validation=0.1", 1, 100);
    char *seen = SBP_NEW(test_arena(), char, COUNT + FIRST_ID);
    int64_t used[SBP_PARTS] = {0};
    int ascents = 0;
    for (sbp_part part = 0; part < SBP_PARTS; part++) {
        sbp_example window;
        sbp_shuffle *stream = feed->mixture[part].stream;
        stream->at = (sbp_position){0};
        for (int32_t last = 0;
             sbp_shuffle_peek(&window, stream, NULL) == SBP_OK && stream->at.epoch == 0;
             last = window.ids[0], stream->at.window++) {
            ascents += window.ids[0] > last;
            for (int i = 0; i < feed->spans.raw; i++, used[part]++)
                assert_true(seen[window.ids[i]]++ == 0 &&
                            (window.ids[i] - FIRST_ID >= HELD_FROM) == part);
        }
    }
    assert_true(used[SBP_TRAINING] > HELD_FROM - feed->spans.raw &&
                used[SBP_HELD_OUT] > COUNT - HELD_FROM - feed->spans.raw);
    assert_in_range(ascents, 3400, 3900); /* half of 7,272 windows */
}

static void a_large_corpus_is_held_a_group_at_a_time_and_resumes_anywhere(void **state)
{
    (void)state;
    enum { COUNT = 9000000 };
    sbp_feed *feed = counting_feed(COUNT, "", 700, 4000);
    sbp_feed *resumed = counting_feed(COUNT, "", 700, 4000);
    sbp_feed *reseeded = counting_feed(COUNT, "train.seed=1", 700, 4000);
    assert_memory_not_equal(feed->batch.input[0].values, reseeded->batch.input[0].values, 400);
    for (int step = 0; step < 2; step++)
        assert_ok(next_batch(feed));
    training(resumed)->at = training(feed)->at;
    assert_int_equal(training(feed)->at.epoch, 1);
    assert_true(training(feed)->group.ids.count < COUNT / 3);
    assert_ok(next_batch(feed));
    assert_ok(next_batch(resumed));
    assert_memory_equal(feed->batch.input[0].values, resumed->batch.input[0].values,
                        feed->batch.size_bytes);
}

/* All blocks in order, with "|" for an end id. */
static const char *text_of(const char *name, const char *content)
{
    sbp_feed *feed = NULL;
    sbp_encoded encoded = {.arena = test_arena()};
    assert_ok(try_feed(&feed, sbp_print(test_arena(), "data.text='%s'", temp_text(name, content)),
                       1, 11));
    for (int64_t b = 0; b < training(feed)->corpus->blocks[SBP_TRAINING]; b++)
        assert_ok(sbp_corpus_read(&encoded, training(feed)->corpus, SBP_TRAINING, b, &test_error));
    const sbp_ids ids = encoded.ids;
    char *text = SBP_NEW(test_arena(), char, ids.count + 1);
    for (int i = 0; i < ids.count; i++)
        text[i] = (char)(ids.at[i] == END ? '|' : ids.at[i] - 3);
    return text;
}

static void text_is_read_as_people_save_it(void **state)
{
    (void)state;
    assert_string_equal(text_of("a.txt", "\xef\xbb\xbf"
                                         "caf\xc3\xa9 one\r\n\r\nand two"),
                        "caf\xc3\xa9 one\n\nand two|");
    assert_string_equal(text_of("a.JSONL", "\xef\xbb\xbf{\"id\": 123456789012345678901, \"text\": "
                                           "\"caf\\u00e9\\none\"}\r\n \r\n{\"text\": \"and two\"}"),
                        "caf\xc3\xa9\none|and two|");
}

static void a_model_that_keeps_its_own_spaces_gets_them(void **state)
{
    (void)state;
    /* The pieces <unk>, </s>, a and the word mark, and a normaliser that puts no mark in front. */
    static const char model[] = "\x0a\x09\x0a\x05<unk>\x18\x02"
                                "\x0a\x08\x0a\x04</s>\x18\x03"
                                "\x0a\x03\x0a\x01"
                                "a"
                                "\x0a\x05\x0a\x03\xe2\x96\x81"
                                "\x1a\x02\x18\x00";
    const sbp_bytes files[SBP_FILES] = {[SBP_FILE_PIECES] = {model, sizeof model - 1}};
    sbp_piece_tokenizer pieces;
    sbp_ids ids = {0};
    if (sbp_pieces_load(&pieces, test_arena(), files, "m", 1000, &test_error) != SBP_OK &&
        strstr(test_error.message, "this build has no"))
        skip();
    assert_ok(sbp_pieces_append(&ids, test_arena(), &pieces, (sbp_bytes){"a a", 3}, &test_error));
    assert_int_equal(ids.count, 3);
    assert_memory_equal(ids.at, ((int32_t[]){2, 3, 2}), 3 * sizeof(int32_t));
}

static void records_are_read_as_python_writes_them(void **state)
{
    (void)state;
    assert_string_equal(text_of("b.jsonl",
                                "{\"text\": null}\n{\"a\": NaN, \"b\": [-Infinity], \"text\": "
                                "\"\\\"NaN\\\" \\ud83d\\ude00 \\ud83d \\\\ud83d\"}"),
                        "\"NaN\" \xf0\x9f\x98\x80 \xef\xbf\xbd \\ud83d|");
}

static void files_of_one_record_are_held_out_whole(void **state)
{
    (void)state;
    const char *path = NULL;
    sbp_feed *feed = NULL;
    for (int i = 0; i < 41; i++)
        path = temp_text(sbp_print(test_arena(), "one%d.jsonl", i),
                         i ? "{\"text\": \"just one record\"}" : "");
    assert_ok(try_feed(&feed,
                       sbp_print(test_arena(), "data={text: '%s', validation: 0.25}",
                                 sbp_path_beside(test_arena(), path, "one*.jsonl")),
                       1, 16));
    assert_true(training(feed)->corpus->blocks[SBP_TRAINING] == 30 &&
                training(feed)->corpus->blocks[SBP_HELD_OUT] == 10);
}

static void blocks_lose_and_repeat_nothing(void **state)
{
    (void)state;
    static const char *const pieces[][3] = {{"a.txt", "a line\n", "a line\n"},
                                            {"b.txt", "word ", "word "},
                                            {"c.txt", "\xe6\x97\xa5", "\xe6\x97\xa5"},
                                            {"d.jsonl", "{\"text\": \"one\"}\n", "one"}};
    enum { COPIES = 50000 };
    for (int p = 0; p < SBP_COUNT(pieces); p++) {
        char *content = sbp_alloc(test_arena(), COPIES + 1, strlen(pieces[p][1]));
        for (char *at = content; at < content + COPIES * strlen(pieces[p][1]);)
            at = stpcpy(at, pieces[p][1]);
        const char *text = text_of(pieces[p][0], content);
        size_t length = strlen(pieces[p][2]);
        for (int i = 0; i < COPIES; i++, text += length + (text[length] == '|'))
            assert_memory_equal(text, pieces[p][2], length);
        assert_string_equal(text, "");
    }
}

/* A block at a time, each through lanes of its own, as if the run resumed before it. */
static sbp_ids stream_of(const sbp_corpus *plain, const char *path, bool reopens)
{
    sbp_corpus corpus = {.rules = plain->rules, .limits = {.lanes = 1}};
    sbp_encoded encoded = {.arena = test_arena()};
    sbp_shards_position at = {0};
    assert_ok(
        sbp_corpus_open(&corpus, test_arena(), (sbp_paths){.at = &path, .count = 1}, &test_error));
    assert_true(corpus.is_streamed);
    sbp_shards *shards = sbp_shards_of(test_arena(), &corpus, SBP_TRAINING);
    while (!sbp_shards_have_ended(shards, &at)) {
        assert_ok(sbp_shards_read(&encoded, &at, shards, 0, 1, &test_error));
        if (reopens)
            shards = sbp_shards_of(test_arena(), &corpus, SBP_TRAINING);
    }
    return encoded.ids;
}

static void a_streamed_file_has_the_tokens_of_its_plain_form(void **state)
{
    (void)state;
    enum { SIZE = 400000 };
    static const struct {
        const char *name, *start, *letter, *end;
        int longest;
    } forms[] = {{"a.txt", "", "w", "\n", 90},
                 {"b.txt", "", "w", " ", 9000},
                 {"c.txt", "", "\xe6\x97\xa5", "", 9},
                 {"d.jsonl", "{\"text\": \"", "w", "\"}\n", 90},
                 {"e.jsonl", "{\"text\": \"", "w", "\"}\n", 150000}};
    for (int f = 0; f < SBP_COUNT(forms); f++) {
        char *content = sbp_alloc(test_arena(), 2, SIZE);
        char *at = content;
        for (uint64_t line = 0; at < content + SIZE; line++) {
            at = stpcpy(at, forms[f].start);
            for (uint64_t i = 0; i <= sbp_random(0, line) % (uint64_t)forms[f].longest; i++)
                at = stpcpy(at, forms[f].letter);
            at = stpcpy(at, forms[f].end);
        }
        sbp_feed *feed = NULL;
        sbp_encoded plain = {.arena = test_arena()};
        const char *path = temp_text(forms[f].name, content);
        assert_ok(try_feed(&feed, sbp_print(test_arena(), "data.text='%s'", path), 1, 11));
        sbp_corpus *corpus = training(feed)->corpus;
        for (int64_t b = 0; b < corpus->blocks[SBP_TRAINING]; b++)
            assert_ok(sbp_corpus_read(&plain, corpus, SBP_TRAINING, b, &test_error));
        gzFile packed = gzopen(path, "wb1");
        assert_true(gzputs(packed, content) > 0 && gzclose(packed) == Z_OK);
        for (int reopens = 0; reopens < 2; reopens++) {
            const sbp_ids ids = stream_of(corpus, path, reopens);
            assert_int_equal(ids.count, plain.ids.count);
            assert_memory_equal(ids.at, plain.ids.at, (size_t)ids.count * sizeof *ids.at);
        }
    }
}

static void bad_files_name_the_place_and_the_fix(void **state)
{
    (void)state;
    static const char *const texts[][3] = {
        {"e.txt", "fine\ncaf\xe9 in Latin-1\n", "e.txt:2: this line is not UTF-8"},
        {"f.txt", "\xff\xfehi!", "UTF-16"},
        {"g.txt", "\x1f\x8b\x08", "g.txt is cut off or damaged"},
        {"h.txt", "short", "has 6 tokens, and one sample takes"},
        {"i.txt", "", "has 0 tokens"},
        {"j.jsonl", "{\"text\": \"a\"}\n\n{\"body\": \"b\"}\n",
         "j.jsonl:3: this record has no \"text\""},
        {"k.json", "[\n{\"text\": \"a\"}\n]\n", "k.json is one JSON array"}};
    static const char *const arrays[][2] = {
        {"{'descr': '<f4', 'fortran_order': False, 'shape': (2,)}", "ids are integers"},
        {"{'descr': '<i2', 'fortran_order': True, 'shape': (2, 2)}", "Fortran order"},
        {"{'descr': '<i4', 'fortran_order': False, 'shape': (3,)}", "ends before its ids"},
        {"{'descr': '<i4', 'fortran_order': False, 'shape': (-2,)}", "malformed"},
        {"{'descr': '<i2', 'fortran_order': False, 'shape': (2, 2)}", "id number 3 is -1, outside"},
        {"{'descr': '>u4', 'fortran_order': False, 'shape': (2,)}",
         "id number 1 is 16842751, outside"}};
    sbp_feed *feed = NULL;
    for (int i = 0; i < SBP_COUNT(texts); i++)
        assert_refused(
            try_feed(&feed,
                     sbp_print(test_arena(), "data.text='%s'", temp_text(texts[i][0], texts[i][1])),
                     1, 32),
            SBP_ERR_INPUT, texts[i][2]);
    for (int i = 0; i < SBP_COUNT(arrays); i++)
        assert_refused(
            try_feed(&feed,
                     sbp_print(test_arena(), "data={tokens: '%s', sentinel: 99}",
                               npy_file("bad.npy", arrays[i][0], "\0\0\0\5\1\0\xff\xff", 8)),
                     1, 32),
            SBP_ERR_INPUT, arrays[i][1]);
    assert_refused(try_feed(&feed, "data.tokens=x.npy", 1, 32), SBP_ERR_INPUT, "data.sentinel");
    assert_refused(try_feed(&feed, "data={tokens: x.npy, sentinel: 5}", 1, 512), SBP_ERR_INPUT,
                   "hides 28 spans, and there are 6");
    assert_refused(try_feed(&feed, "data.text=absent*.txt", 1, 32), SBP_ERR_INPUT,
                   "no file matches");
    assert_refused(try_feed(&feed, "data.text=x.txt", 1, 4), SBP_ERR_INPUT, "too few");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(records_are_read_as_python_writes_them),
        cmocka_unit_test(a_model_that_keeps_its_own_spaces_gets_them),
        cmocka_unit_test(files_of_one_record_are_held_out_whole),
        cmocka_unit_test(inputs_and_targets_weave_back_into_the_raw_tokens),
        cmocka_unit_test(an_epoch_has_each_training_token_at_most_once_and_nearly_all),
        cmocka_unit_test(a_large_corpus_is_held_a_group_at_a_time_and_resumes_anywhere),
        cmocka_unit_test(text_is_read_as_people_save_it),
        cmocka_unit_test(blocks_lose_and_repeat_nothing),
        cmocka_unit_test(a_streamed_file_has_the_tokens_of_its_plain_form),
        cmocka_unit_test(bad_files_name_the_place_and_the_fix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
