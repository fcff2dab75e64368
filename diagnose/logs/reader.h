/* Finds OneFlow's messages in a log. A line may start with anything, and may hold several parts of
 * a message, so parts are found by their phrases. Ranks interleave their lines, so several messages
 * are open at once, each known by what its lines start with. */
#ifndef SBP_DIAGNOSE_LOGS_READER_H
#define SBP_DIAGNOSE_LOGS_READER_H

#include "diagnose/logs/oneflow/block.h"

enum {
    SBP_LOG_NEAR = 64,          /* lines between a failed comparison and its message */
    SBP_LOG_LOOK_BACK = 4096,   /* bytes before a phrase that may belong to it */
    SBP_LOG_LOOK_AHEAD = 65536, /* and after */
    SBP_LOG_LONGEST_SOURCE = 96
};

typedef struct sbp_log_reader sbp_log_reader;

typedef struct {
    const char *words;
    void (*read)(sbp_log_reader *r, const char *at);
    sbp_incident_kind kind;
} sbp_phrase;

struct sbp_log_reader {
    sbp_arena *arena;
    sbp_tally tally;
    SBP_LIST(sbp_block *) open;  /* the one that was last added to comes last */
    bool starts_phrase[1 << 16]; /* by its first two bytes */
    const char *line;
    int64_t number;
    const sbp_phrase *phrase;                /* that is being read */
    char source[SBP_LOG_LONGEST_SOURCE + 2]; /* of this line, once it has had a part */
    bool has_source;
    char held[2 * SBP_LOG_LOOK_BACK + 1]; /* the end of the last line, which the next may go on */
    const char *unfinished, *rest;        /* a phrase that it breaks off in, and what that lacks */
    int64_t raised_at, compared_at;
    sbp_shape compared[2];
    int version;
};

extern const sbp_phrase sbp_phrases[]; /* ended by a row without words */

/* Sets the line's source: its words before `end`, without times. */
void sbp_log_find_source(sbp_log_reader *r, const char *end);
int sbp_log_own_block(const sbp_log_reader *r); /* the latest open one of that source, or -1 */

/* The block that a part belongs to; `start` is where its text starts. */
sbp_block *sbp_log_block_for(sbp_log_reader *r, sbp_message_part part, const char *start);
void sbp_log_close(sbp_log_reader *r, int index);

static inline const char *sbp_log_earliest(const sbp_log_reader *r, const char *at)
{
    return at - sbp_min(at - r->line, SBP_LOG_LOOK_BACK);
}

#endif
