/* JSON that is read as it arrives, plain or gzip, for files of numbers too large to hold as a tree.
 * Every function skips the white space before what it reads. */
#ifndef SBP_FORMATS_JSON_STREAM_H
#define SBP_FORMATS_JSON_STREAM_H

#include <stdint.h>

#include "libsbp/base/arena.h"

typedef struct sbp_json_stream sbp_json_stream;

/* Open until the arena is freed. "-" is standard input. */
sbp_status sbp_stream_open(sbp_json_stream **out, sbp_arena *arena, const char *path,
                           sbp_error *err);

/* Puts the file and the place in it before the message of a failure. A fault of the file itself,
 * such as damaged compression, replaces the message. */
sbp_status sbp_stream_blame(sbp_json_stream *stream, sbp_status status, sbp_error *err);

/* The next character, which stays; -1 at the end. */
int sbp_stream_peek(sbp_json_stream *stream);

/* Steps to the next member of a list or an object, of which `index` members were read. Without one,
 * `*more` is false and the closing bracket has been read. `bracket` is '[' or '{'. */
sbp_status sbp_stream_member(bool *more, sbp_json_stream *stream, char bracket, int64_t index,
                             sbp_error *err);

/* The first `size_bytes` - 1 bytes of a string. Escapes stay as they are written. */
sbp_status sbp_stream_string(char *out, size_t size_bytes, sbp_json_stream *stream, sbp_error *err);
sbp_status sbp_stream_word(sbp_json_stream *stream, const char *word, sbp_error *err);

/* A whole number in any of JSON's forms, such as 1e18 and 15.0. One whose size is past INT64_MAX
 * reads as that. */
sbp_status sbp_stream_integer(int64_t *out, sbp_json_stream *stream, sbp_error *err);

/* Fails unless the file ends here, whole. */
sbp_status sbp_stream_end(sbp_json_stream *stream, sbp_error *err);

#endif
