/* Folds the repeats of a message, so that memory grows only with the different ones. */
#ifndef SBP_DIAGNOSE_LOGS_TALLY_H
#define SBP_DIAGNOSE_LOGS_TALLY_H

#include "diagnose/logs/incident.h"
#include "libsbp/base/map.h"

typedef struct {
    sbp_arena *arena;
    sbp_map interned, known;
    SBP_LIST(sbp_incident *) incidents;
} sbp_tally;

/* The tally's one copy of a row: equal rows give equal pointers. */
const sbp_row *sbp_tally_row(sbp_tally *tally, const sbp_layout *layouts, int inputs, int operands);

/* Copies the incident, if it is new. `scratch` holds its key. */
void sbp_tally_add(sbp_tally *tally, const sbp_incident *incident, sbp_arena *scratch);

/* The incidents in the log's order. One that is cut short joins a whole one that it agrees with. */
sbp_incidents sbp_tally_finish(sbp_tally *tally);

#endif
