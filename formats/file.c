#include "formats/file.h"

#include <errno.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>

sbp_status sbp_file_unreadable(const char *path, sbp_error *err)
{
    return errno == ENOMEM
               ? SBP_OUT_OF_MEMORY(err)
               : SBP_BAD_INPUT(err, "cannot read %s: %s", sbp_path_name(path), strerror(errno));
}

static void close_file(void *file)
{
    fclose(file);
}

static sbp_status read_all(sbp_bytes *out, sbp_arena *arena, FILE *file, const char *path,
                           sbp_error *err)
{
    char *data = NULL;
    size_t size = 0;
    for (size_t capacity = 4096; capacity <= (size_t)1 << 30; capacity *= 4) {
        char *larger = sbp_alloc(arena, capacity + 1, 1);
        if (size)
            memcpy(larger, data, size);
        data = larger;
        size += fread(data + size, 1, capacity - size, file);
        if (ferror(file))
            return sbp_file_unreadable(path, err);
        if (size < capacity) {
            *out = (sbp_bytes){data, size};
            return SBP_OK;
        }
    }
    return SBP_BAD_INPUT(err, "%s is larger than 1 GiB; is it the right file?", path);
}

sbp_status sbp_file_open(FILE **out, sbp_arena *arena, const char *path, sbp_error *err)
{
    *out = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!*out)
        return sbp_file_unreadable(path, err);
    if (*out != stdin)
        sbp_arena_defer(arena, close_file, *out);
    return SBP_OK;
}

sbp_status sbp_file_read(sbp_bytes *out, sbp_arena *arena, const char *path, sbp_error *err)
{
    sbp_arena *holder = sbp_arena_child(arena);
    FILE *file = NULL;
    SBP_TRY(sbp_file_open(&file, holder, path, err));
    sbp_status status = read_all(out, arena, file, sbp_path_name(path), err);
    sbp_arena_free(holder);
    return status;
}

static void unmap(void *resource)
{
    const sbp_bytes *mapped = resource;
    munmap((void *)mapped->data, mapped->size);
}

sbp_status sbp_file_map(sbp_bytes *out, sbp_arena *arena, const char *path, sbp_error *err)
{
    sbp_bytes *mapped = SBP_NEW(arena, sbp_bytes, 1);
    struct stat about;
    if (stat(path, &about) != 0)
        return sbp_file_unreadable(path, err);
    if (!S_ISREG(about.st_mode) || about.st_size == 0)
        return SBP_BAD_INPUT(err, "%s is %s", path,
                             S_ISREG(about.st_mode) ? "empty" : "not a file");
    FILE *file = fopen(path, "rb");
    if (!file)
        return sbp_file_unreadable(path, err);
    void *data = mmap(NULL, (size_t)about.st_size, PROT_READ, MAP_PRIVATE, fileno(file), 0);
    sbp_status status = data == MAP_FAILED ? sbp_file_unreadable(path, err) : SBP_OK;
    fclose(file);
    SBP_TRY(status);
    *out = *mapped = (sbp_bytes){data, (size_t)about.st_size};
    sbp_arena_defer(arena, unmap, mapped);
    return SBP_OK;
}

sbp_status sbp_file_finish(FILE *file, sbp_error *err)
{
    if (fflush(file) != 0 || ferror(file))
        return SBP_FAIL(err, SBP_ERR_IO, "cannot write: %s", strerror(errno));
    return SBP_OK;
}

const char *sbp_path_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

bool sbp_path_exists(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0;
}

bool sbp_path_is_folder(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

bool sbp_path_ends_with(const char *path, const char *suffix)
{
    size_t length = strlen(path);
    return length >= strlen(suffix) && strcasecmp(path + length - strlen(suffix), suffix) == 0;
}

const char *sbp_path_beside(sbp_arena *arena, const char *file, const char *path)
{
    const char *slash = file && path[0] != '/' ? strrchr(file, '/') : NULL;
    return sbp_print(arena, "%.*s%s", slash ? (int)(slash + 1 - file) : 0, slash ? file : "", path);
}
