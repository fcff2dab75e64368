#include <string.h>

#include "formats/safetensors.h"
#include "models/batch.h"
#include "tests/support/support.h"

static const char *file_with(const char *header, const void *data, size_t size)
{
    uint64_t length = strlen(header);
    char *bytes = sbp_print(test_arena(), "12345678%s%*s", header, (int)size, "");
    static int files;
    memcpy(bytes, &length, sizeof length);
    memcpy(bytes + sizeof length + length, data, size);
    return temp_file(sbp_print(test_arena(), "%d.safetensors", files++), bytes,
                     sizeof length + length + size);
}

static void half_precision_values_and_shards_are_read(void **state)
{
    (void)state;
    const uint16_t data[] = {0x3c00, 0xc100, 0x0001, 0x7bff, 0x3f80, 0xc020};
    sbp_safetensors file;
    assert_ok(sbp_safetensors_open(
        &file, test_arena(),
        file_with("{\"h\": {\"dtype\": \"F16\", \"shape\": [2, 2], \"data_offsets\": [0, 8]}, "
                  "\"__metadata__\": {},"
                  "\"b\": {\"dtype\": \"BF16\", \"shape\": [2], \"data_offsets\": [8, 12]}}",
                  data, sizeof data),
        &test_error));
    const sbp_stored *half = sbp_safetensors_find(&file, "h");
    float last[3];
    sbp_stored_read(last, half, 1, 3);
    assert_true(last[0] == -2.5F && last[2] == 65504);
    assert_true(sbp_stored_value(half, 0) == 1 && sbp_stored_value(half, 2) == 0x1p-24);
    assert_true(sbp_stored_value(sbp_safetensors_find(&file, "b"), 1) == -2.5);
}

static void malformed_files_are_refused(void **state)
{
    (void)state;
    static const char *const entries[][2] = {
        {"\"dtype\": \"F32\", \"shape\": [4], \"data_offsets\": [0, 16]",
         "ends before this tensor does"},
        {"\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [0, 8]", "do not match its shape"},
        {"\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [-4, 0]", "malformed"},
        {"\"dtype\": \"F32\", \"shape\": [1]", "malformed"},
        {"\"dtype\": \"F32\", \"shape\": [4294967296, 4294967296], \"data_offsets\": [0, 0]",
         "too large"},
        {"\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [0, 4]", "leave a gap"},
        {"\"dtype\": \"F32\", \"shape\": [1], \"data_offsets\": [4, 8]", "leave a gap"},
        {"\"dtype\": \"F64\", \"shape\": [1], \"data_offsets\": [0, 8]}, \"u\": {"
         "\"dtype\": \"F64\", \"shape\": [1], \"data_offsets\": [0, 8]",
         "overlap"},
        {"\"dtype\": ", "not valid JSON"}};
    sbp_safetensors file;
    for (int i = 0; i < SBP_COUNT(entries); i++) {
        const char *path =
            file_with(sbp_print(test_arena(), "{\"t\": {%s}}", entries[i][0]), "12345678", 8);
        assert_refused(sbp_safetensors_open(&file, test_arena(), path, &test_error), SBP_ERR_INPUT,
                       entries[i][1]);
    }
    assert_refused(sbp_safetensors_open(&file, test_arena(), temp_text("empty", ""), &test_error),
                   SBP_ERR_INPUT, "is empty");
    assert_refused(sbp_safetensors_open(&file, test_arena(),
                                        temp_text("lfs", "version 1\noid sha256:0\n"), &test_error),
                   SBP_ERR_INPUT, "Git LFS");
}

static void a_tensor_that_cannot_be_read_fails_only_when_it_is_used(void **state)
{
    (void)state;
    sbp_safetensors file;
    assert_ok(sbp_safetensors_open(
        &file, test_arena(),
        file_with("{\"small\": {\"dtype\": \"F8_E4M3\", \"shape\": [2], \"data_offsets\": [0, 2]}, "
                  "\"none\": {\"dtype\": \"F32\", \"shape\": [0, 3], \"data_offsets\": [0, 0]}}",
                  "12", 2),
        &test_error));
    assert_refused(sbp_stored_check(sbp_safetensors_find(&file, "small"), &test_error),
                   SBP_ERR_INPUT, "type \"F8_E4M3\"");
    assert_refused(sbp_stored_check(sbp_safetensors_find(&file, "none"), &test_error),
                   SBP_ERR_INPUT, "none is empty");
}

static sbp_status read_batch(sbp_batch *out, const int8_t ids_and_labels[6])
{
    const sbp_model model = {
        .family = sbp_family_find("t5"),
        .facts.vocabulary = 10,
        .t5 = {.vocab_size = 10, .decoder_start_token_id = 7, .pad_token_id = 8}};
    const char *path = file_with(
        "{\"input_ids\": {\"dtype\": \"I8\", \"shape\": [1, 2], \"data_offsets\": [0, 2]},"
        "\"labels\": {\"dtype\": \"I8\", \"shape\": [1, 4], \"data_offsets\": [2, 6]}}",
        ids_and_labels, 6);
    return sbp_batch_read(out, test_arena(), path, &model, &test_error);
}

static void a_batch_is_completed_and_checked(void **state)
{
    (void)state;
    sbp_batch batch;
    assert_ok(read_batch(&batch, (int8_t[]){1, 2, 3, -100, 5, 6}));
    assert_string_equal(batch.input[3].name, "decoder_input_ids");
    assert_memory_equal(batch.input[3].values, ((int32_t[]){7, 3, 8, 5}), 16);
    assert_memory_equal(batch.input[1].values, ((int32_t[]){1, 1}), 8);
    assert_int_equal(batch.input[5].values[0], 3);
    assert_refused(read_batch(&batch, (int8_t[]){1, 10, 3, 4, 5, 6}), SBP_ERR_INPUT,
                   "input_ids[0, 1] is 10; use 0 to 9");
    assert_refused(read_batch(&batch, (int8_t[]){1, 2, 3, -1, 5, 6}), SBP_ERR_INPUT,
                   "labels[0, 1] is -1");
    assert_refused(read_batch(&batch, (int8_t[]){1, 2, -100, -100, -100, -100}), SBP_ERR_INPUT,
                   "every label is -100");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(half_precision_values_and_shards_are_read),
        cmocka_unit_test(malformed_files_are_refused),
        cmocka_unit_test(a_tensor_that_cannot_be_read_fails_only_when_it_is_used),
        cmocka_unit_test(a_batch_is_completed_and_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
