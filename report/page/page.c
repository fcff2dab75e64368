/* The plan as a page. Its scripts draw everything from one JSON document inside it: the plan file,
 * and what only the schedule knows. Times there are in nanoseconds. */
#include <string.h>

#include "report/plan_file/plan_file.h"

extern const unsigned char sbp_page_text[]; /* page.html with its parts, from the build */

enum { COLUMNS = 480 }; /* of a stage's memory */

static void write_levels(sbp_json *json, const sbp_cluster *cluster)
{
    sbp_json_open(json, "levels", '[');
    for (const sbp_level *level = cluster->level; level < cluster->level + cluster->levels;
         level++) {
        sbp_json_open(json, NULL, '{');
        sbp_json_integer(json, "size", level->size);
        sbp_json_integer(json, "bandwidth", (int64_t)level->bytes_per_s);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
}

typedef struct {
    const char *work, *name; /* which is "" if the work says all */
    int64_t ns, hidden_ns;
} expense;

/* The busiest stage's. With the bubble they add up to the step. */
static void write_expenses(sbp_json *json, const sbp_plan *plan, sbp_arena *arena)
{
    const sbp_schedule *schedule = &plan->schedule;
    const sbp_stage *stage = &schedule->stage[schedule->busiest];
    int64_t earlier = plan->request.accumulation - 1;
    expense *all = SBP_NEW(arena, expense, stage->instructions);
    int count = 0;
    sbp_map known = {.arena = arena};
    for (int i = stage->first_instruction; i < stage->first_instruction + stage->instructions;
         i++) {
        const sbp_instruction *in = &schedule->instructions.at[i];
        const char *work = sbp_schedule_work(schedule, schedule->busiest, i);
        const char *name = in->route     ? sbp_print(arena, "%s", sbp_transfer_text(in).text)
                           : in->op >= 0 ? plan->request.graph->ops.at[in->op].def->name
                                         : "";
        const char *key = sbp_print(arena, "%s %s", work, name);
        void **slot = sbp_name_slot(&known, key);
        if (!*slot)
            *(expense *)(*slot = &all[count++]) = (expense){.work = work, .name = name};
        int64_t ns = in->took_ns[0] * earlier + in->took_ns[1];
        ((expense *)*slot)->ns += ns;
        ((expense *)*slot)->hidden_ns += in->route ? in->ns * (in->once ? 1 : earlier + 1) - ns : 0;
    }
    sbp_json_open(json, "expenses", '[');
    for (const expense *e = all; e < all + count; e++) {
        sbp_json_open(json, NULL, '{');
        sbp_json_string(json, "work", e->work);
        sbp_json_string(json, "name", e->name);
        sbp_json_integer(json, "time", e->ns);
        sbp_json_integer(json, "hidden", e->hidden_ns);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
}

/* Each is [start, length, which of forward, backward and weights, micro-batch, chunk]. */
static void write_turns(sbp_json *json, const sbp_schedule *schedule, int stage,
                        const sbp_timeline *timeline)
{
    sbp_json_open(json, "turns", '[');
    for (int64_t i = 0; i < timeline->turns; i++) {
        sbp_turn turn = sbp_pipeline_turn(&schedule->pipeline, timeline->micro_batches, stage, i);
        const sbp_chunk_cost *cost = &schedule->chunk_cost[turn.chunk];
        bool last = turn.micro_batch == timeline->micro_batches - 1;
        const int64_t row[] = {timeline->start_ns[stage * timeline->turns + i],
                               sbp_turn_ns(&schedule->pipeline, cost, turn.phase, last),
                               (turn.phase > SBP_PHASE_FORWARD) + (turn.phase > SBP_PHASE_BACKWARD),
                               turn.micro_batch, turn.chunk};
        sbp_json_integers(json, NULL, row, SBP_COUNT(row));
    }
    sbp_json_close(json, ']');
}

static void write_stage(sbp_json *json, const sbp_schedule *schedule, int s,
                        const sbp_timeline *timeline, sbp_arena *arena)
{
    const sbp_chunk_cost *cost = &schedule->chunk_cost[s];
    const sbp_footprint *most = sbp_schedule_footprint(arena, schedule, s, timeline, COLUMNS);
    sbp_json_open(json, NULL, '{');
    write_turns(json, schedule, s, timeline);
    sbp_json_integers(json, "reduce", (int64_t[]){timeline->finished_ns[s], cost->reduce_ns}, 2);
    sbp_json_integers(json, "update", (int64_t[]){timeline->met_ns, cost->update_ns}, 2);
    sbp_json_integer(json, "peak", schedule->stage[s].peak_bytes);
    sbp_json_integers(json, "lasting", schedule->stage[s].bytes_for, SBP_USE_ACTIVATIONS);
    sbp_json_open(json, "live", '[');
    for (int c = 0; c < COLUMNS; c++)
        sbp_json_integers(json, NULL, (int64_t[]){most[c].activations_bytes, most[c].working_bytes},
                          2);
    sbp_json_close(json, ']');
    sbp_json_close(json, '}');
}

static void write_data(FILE *out, const sbp_plan *plan, sbp_arena *arena)
{
    const sbp_schedule *schedule = &plan->schedule;
    const sbp_timeline timeline = sbp_pipeline_timeline(
        arena, &schedule->pipeline, plan->request.accumulation, schedule->chunk_cost);
    sbp_json json = {.file = out, .is_in_html = true};
    sbp_json_open(&json, NULL, '{');
    sbp_json_open(&json, "plan", '{');
    sbp_plan_write_members(&json, plan);
    sbp_json_close(&json, '}');
    sbp_json_string(&json, "warnings", plan->warnings.text);
    sbp_json_string(&json, "strategy", plan->winner->name);
    write_levels(&json, &plan->request.cluster);
    write_expenses(&json, plan, arena);
    sbp_json_integer(&json, "busiest", schedule->busiest);
    sbp_json_integer(&json, "shown_micro_batches", timeline.micro_batches);
    sbp_json_integer(&json, "shown_time", timeline.step_ns);
    sbp_json_open(&json, "stages", '[');
    for (int s = 0; s < schedule->pipeline.stages; s++)
        write_stage(&json, schedule, s, &timeline, arena);
    sbp_json_close(&json, ']');
    sbp_json_close(&json, '}');
}

static sbp_status write_page(FILE *out, const sbp_plan *plan, sbp_arena *arena, sbp_error *err)
{
    static const char mark[] = "/* data */";
    const char *text = (const char *)sbp_page_text;
    const char *place = strstr(text, mark);
    fwrite(text, 1, (size_t)(place - text), out);
    write_data(out, plan, arena);
    fputs(place + strlen(mark), out);
    return sbp_file_finish(out, err);
}

sbp_status sbp_plan_write_html(FILE *out, const sbp_plan *plan, sbp_error *err)
{
    SBP_RETURN_WITH_SCRATCH(arena, err, write_page(out, plan, arena, err));
}
