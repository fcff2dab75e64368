/* The plan file, and the screen that sums it up. docs/plan-file.md describes the format. */
#ifndef SBP_FORMATS_PLAN_FILE_H
#define SBP_FORMATS_PLAN_FILE_H

#include "formats/json_write.h"
#include "formats/resolve.h"

#define SBP_PLAN_FORMAT "sbp-plan"
#define SBP_PLAN_VERSION 1

extern const char *const sbp_station_keys[SBP_STATIONS];
extern const char *const sbp_purpose_words[SBP_PURPOSES]; /* to stand before a tensor's name */

/* Whether the tensor has a layout of its own at this station. */
bool sbp_plan_has_station(const sbp_plan *plan, int tensor, sbp_station station);

int sbp_plan_stage_of(const sbp_plan *plan, int tensor); /* that makes it, or first uses it */

void sbp_plan_write_json(FILE *out, const sbp_plan *plan);
void sbp_plan_write_move(sbp_json *json, const sbp_plan *plan, const sbp_move *move);
void sbp_plan_write_report(FILE *out, const sbp_plan *plan, sbp_arena *scratch);

/* Applies a plan file's layouts and routes to the config's model, checking each. `input` names the
 * file, which supplies its mesh, pipeline and accumulation. */
sbp_status sbp_plan_read(sbp_plan **out, sbp_arena *arena, sbp_plan_input input, sbp_bytes text,
                         sbp_error *err);

#endif
