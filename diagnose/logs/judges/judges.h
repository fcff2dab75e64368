/* What an incident means and what mends it, in any framework. Each judge fills in the case's
 * finding, and makes do with what a cut message has. Beside each stand the fields that it reads. */
#ifndef SBP_DIAGNOSE_LOGS_JUDGES_JUDGES_H
#define SBP_DIAGNOSE_LOGS_JUDGES_JUDGES_H

#include "diagnose/logs/case.h"

void sbp_judge_by_advice(sbp_case *c); /* advice, detail */

/* A split that is too small or uneven: shape, layout[0], dim; or only size and ways. layout[1] is
 * where the tensor was going. */
void sbp_judge_split(sbp_case *c);

void sbp_judge_layout_count(
    sbp_case *c);                    /* `size` states for `ways` axes; detail[0] is their noun */
void sbp_judge_reshape(sbp_case *c); /* shape in layout[0], to other_shape; or size and ways */

/* A plain tensor of `size` elements, which other_shape does not fit; the quantity of its heads. */
void sbp_judge_part_of_head(sbp_case *c);

void sbp_judge_disagreement(sbp_case *c); /* both layouts, orders and shapes; inputs_are */
void sbp_judge_needs_whole(sbp_case *c);  /* layout[0], dim */

/* layout[0] would become layout[1]. detail[0] is the call that makes a new tensor. */
void sbp_judge_in_place(sbp_case *c);

/* layout[0] goes to layout[1] through a whole copy. The shard is `size` elements of `ways`. */
void sbp_judge_rematerialization(sbp_case *c);

void sbp_judge_indivisible(sbp_case *c); /* `size` of a quantity, over `ways` of a degree */

/* sizes.c: the ways to split `size` that suit the case's model too. */
typedef struct {
    int64_t most;      /* all its divisors suit */
    int64_t chosen;    /* the largest that divides the present ways */
    const char *words; /* "2 or 4, to divide 20 heads and 4 key-value heads" */
} sbp_ways;

/* Sets the case's model aside, with a note, if its heads or experts are not the log's. */
void sbp_case_check_config(sbp_case *c, int64_t size, sbp_logged_quantity quantity);

/* `present` may be 0. Notes what else would do, and what the model then needs. */
sbp_ways sbp_case_find_ways(sbp_case *c, int64_t size, int64_t present, sbp_logged_degree degree);

/* Adds the fix that gives mesh `axis` those ways. Another axis takes the devices that are left. */
void sbp_case_offer_resize(sbp_case *c, const sbp_layout *layout, int axis, sbp_ways ways);

#endif
