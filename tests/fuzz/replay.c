/* Stands in for libFuzzer: gives each file on the command line to the reader, once. */
#include "formats/file.h"
#include "tests/fuzz/readers.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room) // NOLINT(*-non-const-parameter)
{
    (void)data;
    (void)room;
    return size;
}

static sbp_status replay(sbp_arena *arena, const char *path, sbp_error *err)
{
    sbp_bytes bytes = {0};
    SBP_TRY(sbp_file_read(&bytes, arena, path, SBP_MOST_FILE_BYTES, err));
    LLVMFuzzerTestOneInput((const uint8_t *)bytes.data, bytes.size);
    return SBP_OK;
}

static sbp_status guarded(sbp_arena *arena, const char *path, sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, arena, err, replay(arena, path, err));
    return status;
}

int main(int argc, char **argv)
{
    sbp_error err;
    for (int i = 1; i < argc; i++) {
        sbp_arena *arena = sbp_arena_create();
        sbp_status status = guarded(arena, argv[i], &err);
        sbp_arena_free(arena);
        if (status != SBP_OK) {
            fprintf(stderr, "%s\n", err.message);
            return 2;
        }
    }
    return 0;
}
