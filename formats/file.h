/* Files and paths. */
#ifndef SBP_FORMATS_FILE_H
#define SBP_FORMATS_FILE_H

#include <stdbool.h>
#include <stdio.h>

#include "libsbp/arena.h"

typedef struct {
    const char *data;
    size_t size;
} sbp_bytes;

/* A file to read until the arena is freed, or standard input for "-". */
sbp_status sbp_file_open(FILE **out, sbp_arena *arena, const char *path, sbp_error *err);
sbp_status sbp_file_unreadable(const char *path, sbp_error *err); /* from errno */

/* A text file of up to 1 GiB, or standard input for "-". A NUL follows the data. */
sbp_status sbp_file_read(sbp_bytes *out, sbp_arena *arena, const char *path, sbp_error *err);

/* A file of any size, mapped until the arena is freed. */
sbp_status sbp_file_map(sbp_bytes *out, sbp_arena *arena, const char *path, sbp_error *err);

/* Flushes `file`, and reports any write to it that failed. */
sbp_status sbp_file_finish(FILE *file, sbp_error *err);

const char *sbp_path_name(const char *path); /* for messages */
bool sbp_path_exists(const char *path);
bool sbp_path_is_folder(const char *path);
bool sbp_path_ends_with(const char *path, const char *suffix); /* in any letter case */

/* `path` as seen from the folder that holds `file`; with a NULL `file`, as it is. */
const char *sbp_path_beside(sbp_arena *arena, const char *file, const char *path);

#endif
