/* Files and paths. */
#ifndef SBP_FORMATS_FILE_H
#define SBP_FORMATS_FILE_H

#include <stdio.h>

#include "libsbp/base/arena.h"

typedef struct {
    const char *data;
    size_t size;
} sbp_bytes;

bool sbp_bytes_begin(sbp_bytes bytes, const char *start);

/* A file to read until the arena is freed, or standard input for "-". */
sbp_status sbp_file_open(FILE **out, sbp_arena *arena, const char *path, sbp_error *err);
sbp_status sbp_file_unreadable(const char *path, sbp_error *err); /* from errno */

enum { SBP_MOST_CONFIG_BYTES = 16 << 20, SBP_MOST_FILE_BYTES = 512 << 20 };

/* All of a file, or of standard input for "-". A NUL follows the data. */
sbp_status sbp_file_read(sbp_bytes *out, sbp_arena *arena, const char *path, size_t most_bytes,
                         sbp_error *err);

/* The same, with a limit that depends on how the file starts. */
sbp_status sbp_file_read_by(sbp_bytes *out, sbp_arena *arena, const char *path,
                            size_t (*most_bytes)(sbp_bytes start), sbp_error *err);

/* A file of any size, mapped until the arena is freed. */
sbp_status sbp_file_map(sbp_bytes *out, sbp_arena *arena, const char *path, sbp_error *err);

/* Flushes `file`, and reports any write to it that failed. */
sbp_status sbp_file_finish(FILE *file, sbp_error *err);

/* What `write` writes, until the arena is freed. */
sbp_status sbp_file_capture(sbp_bytes *out, sbp_arena *arena, void (*write)(FILE *, const void *),
                            const void *content, sbp_error *err);

typedef SBP_LIST(const char *) sbp_paths;

void sbp_paths_sort(sbp_paths paths); /* alike in every locale */

/* The names in a folder, sorted; none if it cannot be read. */
sbp_paths sbp_folder_list(sbp_arena *arena, const char *folder);

const char *sbp_path_name(const char *path); /* for messages */
bool sbp_path_exists(const char *path);
bool sbp_path_is_taken(const char *path);            /* also by a link that leads nowhere */
bool sbp_path_is_same(const char *a, const char *b); /* both exist, and are no pipe or device */
bool sbp_path_is_folder(const char *path);
bool sbp_path_ends_with(const char *path, const char *suffix); /* in any letter case */

/* A `folder` of "" is the working one. */
const char *sbp_path_join(sbp_arena *arena, const char *folder, const char *name);

/* `path` as seen from the folder that holds `file`; with a NULL `file`, as it is. */
const char *sbp_path_beside(sbp_arena *arena, const char *file, const char *path);

/* The path of a file that `file` names, or NULL if that leads out of its folder, also by a link. If
 * `file` is a link itself, as in Hugging Face's cache, the folder of its target will do too. */
const char *sbp_path_inside(sbp_arena *arena, const char *file, const char *name);

#endif
