/* Damaged logs. test_diagnose.py checks what whole ones mean. */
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_log_cut_anywhere_has_at_most_its_one_finding),
        cmocka_unit_test(a_log_with_wrong_bytes_is_read_or_its_flags_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
