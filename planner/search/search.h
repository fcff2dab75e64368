/* The state of choosing a plan, for choose.c and headroom.c. */
#ifndef SBP_PLANNER_SEARCH_SEARCH_H
#define SBP_PLANNER_SEARCH_SEARCH_H

#include "planner/plan.h"

/* How much too high a guess may be: for its own strategy, and for auto, which may improve on it. */
#define SBP_HAND_DOUBT 1.01
#define SBP_AUTO_DOUBT 1.05

/* A frame that has been prepared for solving. */
typedef struct {
    sbp_parallel frame;
    sbp_arena *arena;
    sbp_request request;
    sbp_space *space;
} sbp_site;

typedef struct {
    sbp_plan *plan;
    sbp_request asked;
    const sbp_scope *scope;
    sbp_survey survey;
    SBP_LIST(sbp_site *) sites;
    SBP_LIST(sbp_entrant) tried; /* with a price of 0 if there was no plan */
    const sbp_site *site;        /* of the best plan, */
    sbp_candidate best;          /* which has no arena until there is one */
    int64_t room_bytes;          /* that a plan may take */
    int solved_again;            /* for headroom */
    bool ran_out;                /* of memory, in some solve */
} sbp_chooser;

/* The solves of one strategy. */
typedef struct {
    sbp_entrant best;
    sbp_error refusal;  /* the first */
    int solves, misses; /* which gave no plan that fits */
} sbp_heat;

bool sbp_chooser_fits(const sbp_chooser *c, sbp_step_cost price);
const sbp_entrant *sbp_chooser_find_tried(const sbp_chooser *c,
                                          const sbp_entrant *wanted); /* or NULL */
int sbp_chooser_afford(const sbp_chooser *c, int solves);
sbp_guess sbp_chooser_for_auto(const sbp_chooser *c, sbp_guess guess);

/* The result becomes the best plan, if it may win and is better. */
void sbp_chooser_solve(sbp_chooser *c, sbp_heat *h, const sbp_guess *guess);

/* Once the best plan is known. It may replace that, and the hand strategies' `rivals`. */
void sbp_chooser_make_room(sbp_chooser *c, sbp_heat *rivals, int count);

#endif
