/* Damaged logs. test_diagnose.py checks what whole ones mean. */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "formats/file.h"
#include "libsbp/base/random.h"
#include "sbp/diagnose.h"
#include "tests/support/support.h"

static const char *const logs[] = {"bare-check",
                                   "heads-do-not-divide",
                                   "matmul-1d-rows",
                                   "no-route-between-meshes",
                                   "reshape-hidden-reshard",
                                   "update-inverted-marker-0.8",
                                   "update-transfer-disabled"};

static sbp_bytes read_log(int index)
{
    sbp_bytes text;
    assert_ok(sbp_file_read(
        &text, test_arena(),
        sbp_print(test_arena(), SBP_SOURCE_DIR "/tests/data/logs/%s.log", logs[index]),
        SBP_MOST_FILE_BYTES, &test_error));
    return text;
}

/* Each of these logs shows a fault, so no part of one may pass for a false alarm. */
static int diagnose(const char *text, size_t size, const sbp_diagnose_options *options,
                    bool is_part)
{
    sbp_findings *findings = NULL;
    sbp_status status =
        sbp_diagnose_log(&findings, temp_file("log", text, size), options, &test_error);
    if (status != SBP_OK) {
        assert_refused(status, SBP_ERR_INPUT, "the flags do not fit");
        return 0;
    }
    FILE *sink = fopen("/dev/null", "w");
    assert_ok(sbp_findings_write(sink, findings, SBP_FORMAT_TEXT, &test_error));
    assert_ok(sbp_findings_write(sink, findings, SBP_FORMAT_JSON, &test_error));
    fclose(sink);
    int count = sbp_findings_count(findings);
    for (int f = 0; is_part && f < count; f++)
        assert_int_not_equal(sbp_findings_verdict(findings, f), SBP_VERDICT_FALSE_ALARM);
    sbp_findings_free(findings);
    return count;
}

static void a_log_cut_anywhere_has_at_most_its_one_finding(void **state)
{
    (void)state;
    for (int l = 0; l < SBP_COUNT(logs); l++) {
        sbp_bytes text = read_log(l);
        assert_int_equal(diagnose(text.data, text.size, NULL, true), 1);
        for (size_t cut = 0; cut < text.size; cut += 3) {
            assert_in_range(diagnose(text.data, cut, NULL, true), 0, 1);
            assert_in_range(diagnose(text.data + cut, text.size - cut, NULL, true), 0, 1);
        }
    }
}

static void a_log_with_wrong_bytes_is_read_or_its_flags_refused(void **state)
{
    (void)state;
    static const char bytes[] = "0123789(),:[]SBP \n\xff";
    const sbp_mesh mesh = mesh_of("2x2");
    const sbp_shape shape = shape_of("64,512,2304");
    const sbp_diagnose_options flags = {
        .version = 1, .mesh = &mesh, .inputs = &shape, .input_count = 1, .to = &shape};
    int found = 0;
    for (uint64_t seed = 0; seed < 1400; seed++) {
        sbp_bytes text = read_log((int)(seed % SBP_COUNT(logs)));
        char *damaged = (char *)text.data;
        for (uint64_t i = 0; i < 4; i++)
            damaged[sbp_random(seed, i) % text.size] =
                bytes[sbp_random(seed, i + 4) % strlen(bytes)];
        found += diagnose(damaged, text.size, seed % 2 ? &flags : NULL, false);
    }
    assert_true(found > 700);
}

/* Sizes of 0 and 1, and shapes that suit no layout, must not reach a division or an index. */
static void any_numbers_in_a_message_give_findings_or_a_refusal(void **state)
{
    (void)state;
    enum { TAIL = 1200, ROUNDS = 40 };
    glob_t paths;
    sbp_config *config = NULL;
    assert_int_equal(glob(SBP_SOURCE_DIR "/tests/data/logs/*.log", 0, NULL, &paths), 0);
    assert_ok(
        sbp_config_create(&config, SBP_SOURCE_DIR "/tests/data/logs/20-heads.json", &test_error));
    const sbp_mesh meshes[] = {mesh_of("4"), mesh_of("2x3"), mesh_of("1x2")};
    const sbp_shape shapes[] = {shape_of("7"), shape_of("1,6,10"), shape_of("()"), shape_of("3,8")};
    size_t found = 0;
    for (uint64_t seed = 0; seed < paths.gl_pathc * ROUNDS; seed++) {
        sbp_bytes whole;
        assert_ok(sbp_file_read(&whole, test_arena(), paths.gl_pathv[seed % paths.gl_pathc],
                                SBP_MOST_FILE_BYTES, &test_error));
        size_t size = whole.size < TAIL ? whole.size : TAIL;
        char *text = (char *)whole.data + whole.size - size;
        for (size_t i = 0; i < size; i++)
            if (text[i] >= '0' && text[i] <= '9' && sbp_random(seed, i) % 8 == 0)
                text[i] = "0112379-"[sbp_random(seed, i + TAIL) % 8];
        uint64_t flags = sbp_random(seed, 2 * (uint64_t)TAIL);
        const sbp_diagnose_options options = {.version = 1,
                                              .mesh = flags & 1 ? &meshes[flags / 16 % 3] : NULL,
                                              .inputs = &shapes[flags / 64 % 4],
                                              .input_count = (flags & 6) == 6,
                                              .config = flags & 8 ? config : NULL};
        found += (size_t)diagnose(text, size, &options, false);
    }
    assert_true(found > paths.gl_pathc * ROUNDS / 2);
    sbp_config_free(config);
    globfree(&paths);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_log_cut_anywhere_has_at_most_its_one_finding),
        cmocka_unit_test(a_log_with_wrong_bytes_is_read_or_its_flags_refused),
        cmocka_unit_test(any_numbers_in_a_message_give_findings_or_a_refusal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
