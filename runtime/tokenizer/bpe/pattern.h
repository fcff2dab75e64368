/* The strings and regular expressions of a tokenizer.json. Those are written for Oniguruma, and
 * PCRE2 runs them. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_PATTERN_H
#define SBP_RUNTIME_TOKENIZER_BPE_PATTERN_H

#include "formats/file.h"

typedef struct sbp_pattern sbp_pattern;

/* Refuses what the two libraries would read differently. */
sbp_status sbp_pattern_compile(const sbp_pattern **out, sbp_arena *arena, const char *text,
                               bool is_regex, sbp_error *err);

/* A walk over the matches in a text of valid UTF-8. Set the text, and leave the rest zero. */
typedef struct {
    sbp_bytes text;
    size_t start, stop; /* of the match; both are the text's size once there is no more */
    bool has_match;
} sbp_matches;

sbp_status sbp_pattern_next(sbp_matches *matches, const sbp_pattern *pattern, sbp_error *err);

/* The bytes of the character that `text` starts with. */
static inline size_t sbp_character_size(const char *text)
{
    unsigned char first = (unsigned char)*text;
    return 1U + (first >= 0xc0) + (first >= 0xe0) + (first >= 0xf0);
}

/* Where the character that ends at `stop`, which is not 0, starts. */
static inline size_t sbp_character_before(const char *text, size_t stop)
{
    size_t start = stop - 1;
    while (start > 0 && (text[start] & 0xc0) == 0x80)
        start--;
    return start;
}

#endif
