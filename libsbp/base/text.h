/* Short texts for messages and reports. They are returned by value, so that a call can stand as a
 * printf argument: printf("%s", sbp_bytes_text(n).text). */
#ifndef SBP_LIBSBP_BASE_TEXT_H
#define SBP_LIBSBP_BASE_TEXT_H

#include <stdint.h>

#include "libsbp/base/arena.h"

typedef struct {
    char text[320];
} sbp_text;

/* Both cut what overflows. */
sbp_text sbp_text_of(const char *format, ...) SBP_PRINTF(1);
void sbp_text_add(sbp_text *text, const char *format, ...) SBP_PRINTF(2);

/* Adds item `index` of `count` to a list of the form "a, b or c". */
void sbp_text_add_option(sbp_text *text, int index, int count, const char *item);

sbp_text sbp_count_text(int64_t count);               /* 274,666,752 */
sbp_text sbp_bytes_text(int64_t bytes);               /* 1.50 GiB */
sbp_text sbp_duration_text(double ns);                /* 12.3 ms */
sbp_text sbp_divisors_text(int64_t n, int64_t least); /* 2, 3, 4, 6 or 12 */
sbp_text sbp_number_text(double number);              /* 1e-05, with a point in any locale */

typedef SBP_LIST(const char *) sbp_words;

/* Appends an item to a list that starts as "". */
const char *sbp_join(sbp_arena *arena, const char *list, const char *separator, const char *item);

bool sbp_is_utf8(const char *text, size_t size);

#define SBP_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The index of `text` among `words`, which NULL ends, in any letter case. The failure lists them.
 */
sbp_status sbp_word_find(int *out, const char *const *words, const char *text, sbp_error *err);

/* Finds the known word that a mistyped one is closest to. */
typedef struct {
    const char *typed;
    const char *best; /* NULL until a word has been offered */
    int distance;
} sbp_nearest;

void sbp_nearest_offer(sbp_nearest *nearest, const char *word);

#endif
