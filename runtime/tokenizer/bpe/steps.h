/* A normaliser or a pre-tokenizer, as a chain of five kinds of step. Each takes a part of the text,
 * and hands one or more parts to the next. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_STEPS_H
#define SBP_RUNTIME_TOKENIZER_BPE_STEPS_H

#include "runtime/tokenizer/bpe/pattern.h"

#define SBP_WORD_MARK "\xe2\x96\x81"

typedef enum {
    SBP_TEXT_COMPOSE,     /* to Unicode's NFC */
    SBP_TEXT_PREPEND,     /* `text` */
    SBP_TEXT_REPLACE,     /* each match by `text` */
    SBP_TEXT_SPLIT,       /* at the matches */
    SBP_TEXT_SPELL_BYTES, /* each as a printable character */
} sbp_text_step_kind;

/* What becomes of the matches of a split. */
typedef enum {
    SBP_MATCH_ISOLATED,
    SBP_MATCH_REMOVED,
    SBP_MATCH_WITH_PREVIOUS,
    SBP_MATCH_WITH_NEXT,
    SBP_MATCH_CONTIGUOUS,
} sbp_match_behavior;

typedef struct {
    char *data;
    size_t size, capacity;
} sbp_step_buffer;

typedef struct {
    sbp_text_step_kind kind;
    const char *text;
    const sbp_pattern *pattern;
    sbp_match_behavior behavior;
    bool is_inverted;                /* the text between the matches counts as the matches */
    bool only_if_absent, only_first; /* limit what is prepended to */
    sbp_step_buffer output, codes;   /* used again for each part */
} sbp_text_step;

typedef struct {
    sbp_arena *arena; /* set this, and leave the rest zero */
    SBP_LIST(sbp_text_step) list;
} sbp_text_steps;

/* Of a text: valid UTF-8. */
typedef struct {
    sbp_bytes text;
    bool is_first; /* it starts where the document does */
} sbp_text_part;

static inline sbp_text_part sbp_text_part_of(sbp_text_part whole, size_t start, size_t stop)
{
    return (sbp_text_part){.text = {whole.text.data + start, stop - start},
                           .is_first = whole.is_first && start == 0};
}

/* The part is not empty, and holds only during the call. */
typedef sbp_status sbp_part_taker(void *context, sbp_text_part part, sbp_error *err);

sbp_status sbp_steps_run(sbp_text_steps *steps, sbp_text_part part, sbp_part_taker *take,
                         void *context, sbp_error *err);

bool sbp_steps_have(const sbp_text_steps *steps, sbp_text_step_kind kind);

/* The bytes that SBP_TEXT_SPELL_BYTES spells as `token`; the token itself if there are none. */
sbp_bytes sbp_bytes_unspell(sbp_arena *arena, const char *token);

#endif
