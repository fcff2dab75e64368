/* Finds the frameworks' messages in a log. A line may start with anything, and may hold several
 * parts of a message, so parts are found by their phrases. Ranks interleave their lines, so several
 * messages are open at once, each known by what its lines start with. */
#ifndef SBP_DIAGNOSE_LOGS_READER_H
#define SBP_DIAGNOSE_LOGS_READER_H

#include "diagnose/logs/block.h"
#include "diagnose/logs/tone.h"

enum {
    SBP_LOG_NEAR = 64,          /* lines between a failed comparison and its message */
    SBP_LOG_LOOK_BACK = 4096,   /* bytes before a phrase that may belong to it */
    SBP_LOG_LOOK_AHEAD = 65536, /* and after */
    SBP_LOG_MOST_WRAPPED = 12,  /* lines that may go on with a message */
    SBP_LOG_LONGEST_SOURCE = 96,
    SBP_LOG_LONGEST_ERROR = 300
};

typedef struct sbp_log_reader sbp_log_reader;

/* A framework's phrases are a table, which a row without words ends. */
struct sbp_phrase {
    const char *words;                               /* of four bytes or more */
    void (*read)(sbp_log_reader *r, const char *at); /* NULL for one that starts a message */
    /* Of a message. */
    sbp_incident_kind kind;
    const sbp_advice *advice;
    sbp_scanner *scan; /* NULL if it has no fields */
    bool is_common;    /* other errors have these words too, so it counts only if it is whole */
    bool is_vague;     /* a message of other words may follow it at once, and then says it all */
    bool is_prose;     /* manuals and notices have them too, so it counts only beside an error */
};

// clang-format off
#define SBP_MESSAGE(text, incident, scanner) {.words = (text), .kind = (incident), .scan = (scanner)}
#define SBP_ADVISED(text, row, scanner) {.words = (text), .advice = &(row), .scan = (scanner)}
// clang-format on

extern const sbp_phrase sbp_oneflow_phrases[], sbp_oneflow_messages[], sbp_torch_phrases[],
    sbp_jax_phrases[], sbp_jax_declarations[], sbp_xla_phrases[], sbp_launcher_phrases[],
    sbp_vllm_phrases[], sbp_torchtitan_phrases[], sbp_deepspeed_phrases[], sbp_crash_phrases[];

typedef struct {
    char text[SBP_LOG_LONGEST_ERROR + 4];
    int64_t line, count; /* 0 if there is none */
} sbp_logged_error;

/* How the log would end if it ended here. crash.c has the rules. */
typedef struct {
    sbp_logged_error raised;                   /* the latest exception or fatal check */
    sbp_logged_error said;                     /* a line that only calls itself an error */
    sbp_logged_error ending;                   /* the first sign of a dead process or peer */
    char explained[SBP_LOG_LONGEST_ERROR + 4]; /* the latest error that a known message was in */
    char sequel[SBP_LOG_LONGEST_ERROR + 4];    /* the line after a `raised` that ends in a colon */
    bool is_fatal;                             /* `raised` cannot be caught */
    bool is_traced;                            /* it came with a stack */
    bool is_survived;                          /* the run has gone on after it */
    bool is_known;                             /* `raised` is that known message */
    bool has_failed;                           /* of a known message, with no progress since */
    bool has_doubt;                            /* an open message is tentative */
    bool is_chained;                           /* the next exception wraps the last */
    bool is_ignoring;                          /* the next exception does not count */
    int64_t failed_line;                       /* of the latest known failure */
    int64_t traceback_line;                    /* of one that has not come to its exception */
    int64_t stack_line;                        /* the latest of any traceback */
    int64_t error_line;                        /* the latest that has an error, at any level */
    int64_t read_line;                         /* the line, and the bytes of it, that are taken */
    size_t read_bytes;
    int64_t known_line, known_at; /* where the latest known message starts */
    int64_t calm_line;            /* from which `progress` counts */
    sbp_log_progress progress;
} sbp_crash;

struct sbp_log_reader {
    sbp_arena *arena;
    sbp_tally tally;
    SBP_LIST(sbp_block *) open; /* the one that was last added to comes last */
    const char *recent;         /* the last lines, of which `line` is the end */
    const char *line;
    int64_t number, serial;                  /* in the file; among the clean lines */
    const sbp_phrase *phrase;                /* that is being read */
    const sbp_log_dialect *dialect;          /* of its table */
    char source[SBP_LOG_LONGEST_SOURCE + 2]; /* of this line, once it has had a part */
    bool has_source;
    bool joins_next; /* what the line says may come to its phrase only on the next */
    int64_t raised_at, compared_at;
    sbp_shape compared[2];
    int version;
    char last_mesh[512];
    sbp_crash crash;
};

/* read.c: the incidents of the log at `path`, or else in `text`. They live in `arena`. */
sbp_status sbp_log_read(sbp_incidents *out, sbp_arena *arena, const char *path, sbp_bytes text,
                        sbp_error *err);

/* sources.c. Sets the line's source: its words before `end`, without times. */
void sbp_log_find_source(sbp_log_reader *r, const char *end);
int sbp_log_own_block(const sbp_log_reader *r); /* the latest open one of that source, or -1 */

/* The block that a part belongs to; `start` is where its text starts. */
sbp_block *sbp_log_block_for(sbp_log_reader *r, sbp_message_part part, const char *start);
sbp_block *sbp_log_resume(sbp_log_reader *r, int index); /* makes an open block the last */
void sbp_log_close(sbp_log_reader *r, int index);

/* Past the prefix that `line`, the present one, shares with the one before, numbers aside. */
const char *sbp_log_past_prefix(const sbp_log_reader *r, const char *line);

/* messages.c reads every message but a mismatch. */
void sbp_log_read_message(sbp_log_reader *r, const char *at);
void sbp_log_read_sequel(sbp_log_reader *r, const char *at); /* a later line of one */
void sbp_log_read_chain(sbp_log_reader *r, const char *at);  /* another exception wraps it */
void sbp_log_read_on(sbp_log_reader *r, const char *line);   /* a line without a phrase */

/* Keeps or drops the tentative messages, once the log has shown whether the run went on. */
void sbp_log_settle(sbp_log_reader *r, bool went_on);

/* Gives the block the text around a phrase, up to its next use, and reads it. */
void sbp_log_read_text(sbp_log_reader *r, sbp_block *block, const char *at);

/* crash.c */
void sbp_crash_read_line(sbp_log_reader *r); /* after its phrases */
void sbp_crash_finish(sbp_log_reader *r);    /* tallies the last error, unless it is explained */

static inline void sbp_crash_await_progress(sbp_log_reader *r)
{
    r->crash.progress = (sbp_log_progress){0};
    r->crash.calm_line = r->serial;
}

static inline void sbp_crash_explain(sbp_log_reader *r)
{
    sbp_crash *crash = &r->crash;
    crash->failed_line = r->number;
    memcpy(crash->explained, crash->raised.text, sizeof crash->explained);
    crash->is_known = crash->has_failed = true;
    crash->traceback_line = 0;
    sbp_crash_await_progress(r);
}

static inline const char *sbp_log_earliest(const sbp_log_reader *r, const char *at)
{
    return at - sbp_min(at - r->line, SBP_LOG_LOOK_BACK);
}

#endif
