/* Reads and plans the runs. */
#include <string.h>

#include "driver/fit/fit.h"
#include "planner/frameworks/framework.h"

/* In the order of sbp_run_figures. */
static const sbp_key measures[] = {{.name = "step_seconds",
                                    .type = SBP_KEY_QUANTITY,
                                    .dimension = SBP_IN_SECONDS,
                                    .least = 1e-6,
                                    .most = 1e6},
                                   {.name = "allocated",
                                    .type = SBP_KEY_QUANTITY,
                                    .dimension = SBP_IN_BYTES,
                                    .least = 1e6,
                                    .most = 1e15},
                                   {.name = "reserved",
                                    .type = SBP_KEY_QUANTITY,
                                    .dimension = SBP_IN_BYTES,
                                    .least = 1e6,
                                    .most = 1e15},
                                   {.name = "out_of_memory", .type = SBP_KEY_BOOL}};

static sbp_status read_measure(sbp_run_figures *figures, sbp_arena *arena, const sbp_member *member,
                               sbp_error *err)
{
    double *const numbers[] = {&figures->seconds, &figures->allocated_bytes,
                               &figures->reserved_bytes};
    int m = 0;
    while (m < SBP_COUNT(measures) && strcmp(measures[m].name, member->key) != 0)
        m++;
    if (m == SBP_COUNT(measures))
        return SBP_BAD_INPUT(err,
                             "a run measures step_seconds, allocated, reserved or out_of_memory");
    sbp_key key = measures[m];
    if (key.dimension == SBP_IN_SECONDS && /* its name is its unit */
        sbp_quantity_parse(&(double){0}, member->value->text, SBP_IN_NUMBER, NULL) == SBP_OK)
        key.dimension = SBP_IN_NUMBER;
    sbp_assignment given = {.key = &key, .value = member->value};
    SBP_TRY(sbp_assignment_parse(&given, arena, NULL, err));
    if (m < SBP_COUNT(numbers))
        *numbers[m] = given.is_unset ? 0 : given.number[0];
    else
        figures->is_out_of_memory = !given.is_unset && given.integer;
    return SBP_OK;
}

/* They may be nested or dotted, as any key. */
static sbp_status read_measured(sbp_measured_run *run, sbp_arena *arena, const sbp_value *keys,
                                sbp_error *err)
{
    static const char dotted[] = "measured.";
    const sbp_run_figures *m = &run->measured;
    SBP_LIST(sbp_member) given = {0};
    const sbp_value *nested = sbp_value_get(keys, "measured");
    for (int i = 0; nested->kind == SBP_VALUE_MAP && i < nested->members.count; i++)
        *SBP_PUSH(arena, given) = nested->members.at[i];
    for (const sbp_member *key = keys->members.at; key < SBP_END(keys->members); key++)
        if (strncmp(key->key, dotted, strlen(dotted)) == 0)
            *SBP_PUSH(arena, given) =
                (sbp_member){key->key + strlen(dotted), key->value, key->line};
    for (const sbp_member *member = given.at; member < SBP_END(given); member++)
        SBP_TRY_AT(sbp_print(arena, "%s: measured.%s", run->where, member->key),
                   read_measure(&run->measured, arena, member, err), err);
    if (!m->seconds && !m->allocated_bytes && !m->reserved_bytes && !m->is_out_of_memory)
        return SBP_BAD_INPUT(
            err, "%s: this run has no measurement; add one, as in `measured: {step_seconds: 1.9}`",
            run->where);
    if (m->is_out_of_memory && m->seconds)
        return SBP_BAD_INPUT(
            err,
            "%s: a run that ran out of memory has no step; remove step_seconds or out_of_memory",
            run->where);
    if (m->reserved_bytes && m->allocated_bytes > m->reserved_bytes)
        return SBP_BAD_INPUT(
            err, "%s: allocated is more than reserved, of which it is a part; they may be swapped",
            run->where);
    return SBP_OK;
}

/* It is planned even if it does not fit, since that is among the things to learn. */
static sbp_status plan_run(sbp_measured_run *run, sbp_arena *arena, const sbp_config *config,
                           sbp_error *err)
{
    sbp_request request;
    sbp_warnings unheard = sbp_warnings_in(arena);
    SBP_TRY(
        sbp_resolve_request(&request, &unheard, arena, &(sbp_plan_input){.config = config}, err));
    request.progress = NULL;
    SBP_TRY(sbp_search(&run->plan, arena, &request, err));
    run->unfitted_seconds = 1e-9 * (double)sbp_schedule_step_ns(&run->plan->schedule);
    return SBP_OK;
}

static sbp_status add_run(sbp_fit *fit, const sbp_config *config, const sbp_member *item,
                          sbp_error *err)
{
    const sbp_assignment *list = config->given.runs;
    sbp_measured_run *run = SBP_PUSH(fit->arena, fit->runs);
    sbp_config *own = sbp_config_copy(fit->arena, config);
    run->where = list->line ? sbp_where(fit->arena, list->file, item->line) : list->file;
    run->where = sbp_print(fit->arena, "%s: run %d", run->where, fit->runs.count);
    if (item->value->kind != SBP_VALUE_MAP)
        return SBP_BAD_INPUT(
            err, "%s must be a map, as in `- {parallel.tp: 2, measured: {step_seconds: 1.9}}`",
            run->where);
    SBP_TRY(read_measured(run, fit->arena, item->value, err));
    SBP_TRY(sbp_config_add_run(own, item->value, err));
    if (config->progress)
        config->progress(
            config->progress_context,
            sbp_text_of("planning run %d of %d", fit->runs.count, list->value->members.count).text);
    sbp_status status = plan_run(run, fit->arena, own, err);
    if (status != SBP_OK)
        return sbp_error_at(run->where, status, err);
    const sbp_request *request = &run->plan->request;
    const sbp_request *first = &fit->runs.at[0].plan->request;
    if (request->framework != first->framework)
        return SBP_BAD_INPUT(err, "%s is for %s, and run 1 for %s; fit each target by itself",
                             run->where, request->framework->name, first->framework->name);
    for (int c = 0; c < SBP_CONSTANTS; c++)
        if (request->software.constant[c] != first->software.constant[c])
            return SBP_BAD_INPUT(err,
                                 "%s has another %s than run 1; a constant belongs to all runs",
                                 run->where, sbp_constant_keys[c]->name);
    if (fit->device && (!own->given.preset || strcmp(own->given.preset->text, fit->device) != 0))
        fit->device = NULL;
    else if (fit->runs.count == 1 && own->given.preset)
        fit->device = sbp_print(fit->arena, "%s", own->given.preset->text);
    return SBP_OK;
}

/* The constants hold for the software as it was set up. */
static void keep_settings(sbp_fit *fit, const sbp_config *config)
{
    const sbp_assignment *const given[] = {config->given.context, config->given.overlaps,
                                           config->given.compile, config->given.loss_chunks,
                                           config->given.half_gradients};
    for (int i = 0; i < SBP_COUNT(given); i++)
        if (given[i])
            *SBP_PUSH(fit->arena, fit->kept) =
                sbp_print(fit->arena, "%s: %s", strchr(given[i]->key->name, '.') + 1,
                          sbp_value_flat(fit->arena, given[i]->value));
}

static sbp_status create(sbp_fit **out, sbp_arena *arena, const sbp_config *config, sbp_error *err)
{
    sbp_fit *fit = *out = SBP_NEW(arena, sbp_fit, 1);
    *fit = (sbp_fit){.arena = arena, .warnings = sbp_warnings_in(arena)};
    int count = config->given.runs ? config->given.runs->value->members.count : 0;
    if (count < SBP_FEWEST_RUNS)
        return SBP_BAD_INPUT(err,
                             "%s: %d run%s too few to fit; list at least %d under `runs`, and "
                             "better 8 that differ, as docs/fitting.md shows",
                             SBP_WHERE(config, runs), count, count == 1 ? " is" : "s are",
                             SBP_FEWEST_RUNS);
    if (count > SBP_MOST_RUNS)
        return SBP_BAD_INPUT(
            err, "%s: there are %d runs; keep at most %d, which are plenty for so few constants",
            SBP_WHERE(config, runs), count, SBP_MOST_RUNS);
    for (int r = 0; r < count; r++)
        SBP_TRY(add_run(fit, config, &config->given.runs->value->members.at[r], err));
    const sbp_request *request = &fit->runs.at[0].plan->request;
    fit->framework = request->framework;
    for (int c = 0; c < SBP_CONSTANTS; c++)
        fit->start[c] = fit->constant[c] = request->software.constant[c];
    if (!fit->framework->launch && !config->given.target)
        sbp_warn(&fit->warnings, "parallel.target is not set, so these are taken for runs of sbp "
                                 "train; for a framework's, name it or the nearest");
    keep_settings(fit, config);
    SBP_TRY(sbp_fit_time(fit, config, err));
    SBP_TRY(sbp_fit_memory(fit, err));
    if (!fit->timed && !fit->has_memory)
        return SBP_BAD_INPUT(err,
                             "%s: too few of the runs differ; give step_seconds, or the memory, "
                             "for at least %d that differ in their layout, batch or model",
                             SBP_WHERE(config, runs), SBP_FEWEST_RUNS);
    return SBP_OK;
}

sbp_status sbp_fit_create(sbp_fit **out, const sbp_config *config, sbp_error *err)
{
    *out = NULL;
    if (!config)
        return SBP_BAD_INPUT(err, "a fit needs a config with `runs`");
    SBP_RETURN_CREATED(out, arena, err, create(out, arena, config, err));
}

void sbp_fit_free(sbp_fit *fit)
{
    if (fit)
        sbp_arena_free(fit->arena);
}

const char *sbp_fit_warnings(const sbp_fit *fit)
{
    return fit->warnings.text;
}
