/* A mismatch's candidates, each with what it would take to bring the inputs to it. */
#ifndef SBP_DIAGNOSE_LOGS_ONEFLOW_STUDY_H
#define SBP_DIAGNOSE_LOGS_ONEFLOW_STUDY_H

#include "diagnose/logs/oneflow/oneflow.h"

typedef struct {
    const sbp_row *row;
    int order;
    int mismatches, fixed_moves, moves;
    bool moves_weight;
    sbp_traffic total;
} sbp_candidate_row;

typedef struct {
    sbp_case *c;
    const sbp_mismatch *m;
    const sbp_logged_input *input;
    int inputs, axes;
    int weight;                             /* the input that an optimizer updates, or -1 */
    bool is_fixed[SBP_MAX_LOGGED_OPERANDS]; /* the input may not move */
    sbp_row_list rows;                      /* for the whole mesh */
    bool rows_are_whole;
    sbp_candidate_row *options;
} sbp_study;

void sbp_study_list_rows(sbp_study *s); /* also sets `axes` */

/* The rest need every input's layout, on that many axes. The first leaves `total` out. */
sbp_candidate_row sbp_study_measure(const sbp_study *s, const sbp_row *row, int order);
sbp_traffic sbp_study_traffic(const sbp_study *s, const sbp_row *row);

/* The row `like` another, or with NULL the one that takes the inputs as they are; or NULL. */
const sbp_row *sbp_study_find_row(const sbp_study *s, const sbp_row_list *rows,
                                  const sbp_row *like);

/* Adds the cheapest sound candidates to the finding, as its fixes and its nearest candidates. */
void sbp_study_offer_fixes(sbp_study *s, int most);

#endif
