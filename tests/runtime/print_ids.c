/* Prints the ids that training gives a corpus, in order, for tests/frameworks/ to compare.
 *
 *     print_ids MODEL_FOLDER CORPUS [--decode | --time]
 *
 * The first line has a T5's first sentinel, or a causal model's start id. --decode prints the ids'
 * text in place of both, and --time the seconds that reading and encoding took.
 */
#include <stdio.h>
#include <time.h>

#include "runtime/data/sources.h"
#include "tests/support/support.h"

static void print_ids(const sbp_tokenizer *tokenizer, sbp_ids ids)
{
    printf("%d\n", (int)(tokenizer->is_causal ? tokenizer->start_id : tokenizer->sentinels.first));
    for (int i = 0; i < ids.count; i++)
        printf("%d ", ids.at[i]);
}

static void print_text(const sbp_tokenizer *tokenizer, sbp_ids ids)
{
    for (int i = 0; i < ids.count; i++) {
        const sbp_bytes text = sbp_tokenizer_decode(test_arena(), tokenizer, ids.at[i]);
        fwrite(text.data, 1, text.size, stdout);
    }
}

int main(int argc, char **argv)
{
    enum { VOCABULARY = 1 << 20 };
    sbp_config *config = NULL;
    sbp_tokenizer tokenizer;
    sbp_sources sources;
    sbp_encoded encoded = {.arena = test_arena()};
    assert_in_range(argc, 3, 4);
    const char *flag = argc > 3 ? argv[3] : "";
    assert_ok(try_config(&config, argv[1],
                         sbp_print(test_arena(), "data={text: '%s', max_unknown: 1}", argv[2])));
    assert_ok(sbp_tokenizer_open(&tokenizer, test_arena(), config,
                                 &(sbp_run_origin){.weights = argv[1]}, VOCABULARY, 1,
                                 &test_error));
    const sbp_data_rules rules =
        sbp_data_rules_of(test_arena(), config, SBP_DATA_TEXT, &tokenizer, VOCABULARY);
    clock_t start = clock();
    assert_ok(sbp_sources_open(&sources, test_arena(),
                               &(sbp_sources_spec){.rules = &rules, .paths = config->given.text},
                               &test_error));
    for (int64_t block = 0; block < sources.at->corpus->blocks[SBP_TRAINING]; block++)
        assert_ok(sbp_corpus_read(&encoded, sources.at->corpus, SBP_TRAINING, block, &test_error));
    if (strcmp(flag, "--time") == 0)
        printf("%.3f\n", (double)(clock() - start) / CLOCKS_PER_SEC);
    else if (strcmp(flag, "--decode") == 0)
        print_text(&tokenizer, encoded.ids);
    else
        print_ids(&tokenizer, encoded.ids);
    sbp_config_free(config);
    return 0;
}
