/* The plan file, and the screen that sums it up. docs/plan-file.md describes the format. */
#ifndef SBP_REPORT_PLAN_FILE_PLAN_FILE_H
#define SBP_REPORT_PLAN_FILE_PLAN_FILE_H

#include "driver/request.h"
#include "formats/json/write.h"

#define SBP_PLAN_FORMAT "sbp-plan"
#define SBP_PLAN_VERSION 1

extern const char *const sbp_station_keys[SBP_STATIONS];
extern const char *const sbp_purpose_words[SBP_PURPOSES]; /* to stand before a tensor's name */

/* Whether the tensor has a layout of its own at this station. */
bool sbp_plan_has_station(const sbp_plan *plan, int tensor, sbp_station station);

int sbp_plan_stage_of(const sbp_plan *plan, int tensor); /* that makes it, or first uses it */

void sbp_plan_write_json(FILE *out, const sbp_plan *plan);
void sbp_plan_write_members(sbp_json *json, const sbp_plan *plan); /* of the open map */
void sbp_plan_write_parallel(sbp_json *json, const sbp_parallel *parallel,
                             const sbp_pipeline *pipeline);
void sbp_plan_write_move(sbp_json *json, const sbp_plan *plan, const sbp_move *move);
void sbp_plan_write_report(FILE *out, const sbp_plan *plan, sbp_arena *scratch);

/* Checks the format and the version, and fills in the mesh, the pipeline and the accumulation. */
sbp_status sbp_plan_read_heading(sbp_plan_input *out, const sbp_value *root, sbp_arena *scratch,
                                 sbp_error *err);

/* members.c. Checks it against the tensor and the mesh. */
sbp_status sbp_plan_read_layout(sbp_layout *out, const sbp_value *value, const sbp_shape *shape,
                                const sbp_mesh *mesh, sbp_arena *scratch, sbp_error *err);

/* Expects the pipeline's stages and interleaving. */
sbp_status sbp_plan_read_boundaries(sbp_pipeline *pipeline, sbp_arena *arena, const sbp_value *list,
                                    int layers, sbp_error *err);
sbp_status sbp_plan_read_modes(sbp_recompute **out, sbp_arena *arena, const sbp_value *list,
                               sbp_error *err);

/* refit.c: gives a plan that has its space the layouts and the schedule that suit the parameters of
 * a file. */
sbp_status sbp_plan_refit(sbp_plan *plan, const sbp_value *root, sbp_arena *scratch,
                          sbp_error *err);

/* Applies a plan file's layouts and routes to the config's model, checking each. `input` names the
 * file, which supplies its mesh, pipeline and accumulation. */
sbp_status sbp_plan_read(sbp_plan **out, sbp_arena *arena, sbp_plan_input input, sbp_bytes text,
                         sbp_error *err);

#endif
