#include "formats/file.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/stat.h>

bool sbp_bytes_begin(sbp_bytes bytes, const char *start)
{
    return bytes.size >= strlen(start) && memcmp(bytes.data, start, strlen(start)) == 0;
}

sbp_status sbp_file_unreadable(const char *path, sbp_error *err)
{
    int cause = errno;
    if (cause == ENOMEM)
        return SBP_OUT_OF_MEMORY(err);
    return SBP_BAD_INPUT(err, "cannot read %s: %s", sbp_path_name(path),
                         cause == ENOENT && sbp_path_is_taken(path)
                             ? "it is a link to a file that is missing"
                             : strerror(cause));
}

static void close_file(void *file)
{
    fclose(file);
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

static void free_content(void *content)
{
    free(*(char **)content);
}

/* `most_for` may be NULL. */
static sbp_status read_all(sbp_bytes *out, sbp_arena *arena, FILE *file, const char *path,
                           size_t most, size_t (*most_for)(sbp_bytes), sbp_error *err)
{
    char **data = SBP_NEW(arena, char *, 1);
    size_t size = 0;
    struct stat about;
    size_t known =
        fstat(fileno(file), &about) == 0 && S_ISREG(about.st_mode) ? (size_t)about.st_size : 0;
    sbp_arena_defer(arena, free_content, (void *)data);
    for (size_t room = 4096;; room = 2 * size > most ? most + 1 : 2 * size) {
        char *larger = realloc(*data, room + 1);
        if (!larger)
            return SBP_OUT_OF_MEMORY(err);
        *data = larger;
        size += fread(larger + size, 1, room - size, file);
        larger[size] = '\0';
        *out = (sbp_bytes){larger, size};
        if (ferror(file))
            return sbp_file_unreadable(path, err);
        if (most_for)
            most = most_for(*out);
        if (size > most || known > most)
            return SBP_BAD_INPUT(err, "%s is larger than %zu MiB; is it the right file?",
                                 sbp_path_name(path), most >> 20);
        if (size < room)
            return SBP_OK;
    }
}

static sbp_status read_path(sbp_bytes *out, sbp_arena *arena, const char *path, size_t most,
                            size_t (*most_for)(sbp_bytes), sbp_error *err)
{
    sbp_arena *holder = sbp_arena_child(arena);
    FILE *file = NULL;
    SBP_TRY(sbp_file_open(&file, holder, path, err));
    sbp_status status = read_all(out, arena, file, path, most, most_for, err);
    sbp_arena_free(holder);
    return status;
}

sbp_status sbp_file_read(sbp_bytes *out, sbp_arena *arena, const char *path, size_t most_bytes,
                         sbp_error *err)
{
    return read_path(out, arena, path, most_bytes, NULL, err);
}

sbp_status sbp_file_read_by(sbp_bytes *out, sbp_arena *arena, const char *path,
                            size_t (*most_bytes)(sbp_bytes start), sbp_error *err)
{
    return read_path(out, arena, path, 0, most_bytes, err);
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

typedef struct {
    FILE *file;
    char *data;
    size_t size;
} capture;

static void free_capture(void *resource)
{
    capture *c = resource;
    if (c->file)
        fclose(c->file);
    free(c->data);
}

sbp_status sbp_file_capture(sbp_bytes *out, sbp_arena *arena, void (*write)(FILE *, const void *),
                            const void *content, sbp_error *err)
{
    capture *c = SBP_NEW(arena, capture, 1);
    sbp_arena_defer(arena, free_capture, c);
    c->file = open_memstream(&c->data, &c->size);
    if (!c->file)
        return SBP_OUT_OF_MEMORY(err);
    write(c->file, content);
    bool failed = ferror(c->file);
    failed |= fclose(c->file) != 0;
    c->file = NULL;
    *out = (sbp_bytes){c->data, c->size};
    return failed || !c->data ? SBP_OUT_OF_MEMORY(err) : SBP_OK;
}

static int by_bytes(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

void sbp_paths_sort(sbp_paths paths)
{
    if (paths.count)
        qsort(paths.at, (size_t)paths.count, sizeof *paths.at, by_bytes);
}

static void close_listing(void *listing)
{
    closedir(listing);
}

sbp_paths sbp_folder_list(sbp_arena *arena, const char *folder)
{
    sbp_paths names = {0};
    sbp_arena *holder = sbp_arena_child(arena);
    DIR *listing = opendir(*folder ? folder : ".");
    if (listing)
        sbp_arena_defer(holder, close_listing, listing);
    else if (errno == ENOMEM)
        sbp_arena_unwind(arena);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            *SBP_PUSH(arena, names) = sbp_print(arena, "%s", entry->d_name);
    sbp_arena_free(holder);
    sbp_paths_sort(names);
    return names;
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

bool sbp_path_is_taken(const char *path)
{
    struct stat about;
    return lstat(path, &about) == 0;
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

bool sbp_path_is_same(const char *a, const char *b)
{
    struct stat first;
    struct stat second;
    return a && b && stat(a, &first) == 0 && stat(b, &second) == 0 &&
           (S_ISREG(first.st_mode) || S_ISDIR(first.st_mode)) && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

const char *sbp_path_join(sbp_arena *arena, const char *folder, const char *name)
{
    return sbp_print(arena, "%s%s%s", folder,
                     !*folder || sbp_path_ends_with(folder, "/") ? "" : "/", name);
}

const char *sbp_path_beside(sbp_arena *arena, const char *file, const char *path)
{
    const char *slash = file && path[0] != '/' ? strrchr(file, '/') : NULL;
    return sbp_print(arena, "%.*s%s", slash ? (int)(slash + 1 - file) : 0, slash ? file : "", path);
}

/* Both are real paths. */
static bool is_in_folder_of(const char *path, const char *file)
{
    return strncmp(path, file, (size_t)(strrchr(file, '/') + 1 - file)) == 0;
}

const char *sbp_path_inside(sbp_arena *arena, const char *file, const char *name)
{
    if (*name == '/' || strstr(sbp_print(arena, "/%s/", name), "/../"))
        return NULL;
    const char *path = sbp_path_beside(arena, file, name);
    char real[PATH_MAX];
    char home[PATH_MAX];
    if (!realpath(path, real))
        return sbp_path_exists(path) ? NULL : path; /* whoever opens it says that it is missing */
    bool is_inside = (realpath(sbp_path_beside(arena, file, "."), home) &&
                      is_in_folder_of(real, sbp_print(arena, "%s/", home[1] ? home : ""))) ||
                     (realpath(file, home) && is_in_folder_of(real, home));
    return is_inside ? path : NULL;
}
