/* One message while its lines arrive. */
#ifndef SBP_DIAGNOSE_LOGS_BLOCK_H
#define SBP_DIAGNOSE_LOGS_BLOCK_H

#include "diagnose/logs/scan.h"
#include "diagnose/logs/tally.h"
#include "formats/file.h"

typedef struct sbp_phrase sbp_phrase;

/* The parts of a mismatch, in the order in which they are printed. */
typedef enum {
    SBP_PART_PRODUCER, /* this and the next are of the debug print only */
    SBP_PART_SHAPE,    /* and the candidates that were tried */
    SBP_PART_HEAD,
    SBP_PART_INTRO,
    SBP_PART_NAMES,
    SBP_PART_ROW,
    SBP_PART_TAIL,
    SBP_PART_CHOICE,
    SBP_PART_MESSAGE /* all of any other message */
} sbp_message_part;

typedef struct {
    sbp_arena *arena;
    const char *source;    /* what the lines start with, which tells ranks apart */
    sbp_message_part part; /* the last one seen */
    int64_t last_line;
    sbp_incident incident;
    SBP_LIST(sbp_logged_input) producers;
    sbp_map listed;  /* the rows */
    int tried_index; /* the last candidate that the debug print tried, and its first input */
    sbp_layout tried;
    int64_t intro_line;
    bool has_names;
    bool is_steady;    /* two of its lines had the same source */
    int rows_in_order; /* those before the first gap */
    int tails;         /* its incident counts the heads */

    /* Of a tail or another message, which may go on in later lines. */
    const sbp_phrase *phrase;
    const char *text, *before;
    size_t phrase_at;
    int64_t serial; /* of its first line */
    int lines_awaited;
    bool is_whole;
    bool is_wrapped;   /* by a later exception */
    bool is_raised;    /* as an exception's message */
    bool is_tentative; /* it may be a notice, and is dropped if the run goes on */
    bool is_dropped;
} sbp_block;

/* "(layouts) -> (layouts)," */
typedef struct {
    sbp_layout layout[SBP_MAX_LOGGED_OPERANDS];
    int inputs, operands;
    bool is_1d;
} sbp_scanned_row;

bool sbp_row_scan(sbp_scanned_row *out, const char *at);
bool sbp_names_follow(const char *arrow); /* whether the arrow is that of the names */

bool sbp_block_takes_row(const sbp_block *block, const sbp_scanned_row *row);
void sbp_block_add_row(sbp_block *block, sbp_tally *tally, const sbp_scanned_row *row);
void sbp_block_read_names(sbp_block *block, const char *at, int64_t line);
void sbp_block_mark_gap(sbp_block *block); /* rows are left out here */
void sbp_block_read_choice(sbp_block *block, int index);

/* Reads the inputs' layouts, and returns whether that is all of them. */
bool sbp_block_read_tail(sbp_block *block, const char *text);

/* Hands the message to the tally, if enough of it came to be one. */
void sbp_block_close(sbp_block *block, sbp_tally *tally);

#endif
