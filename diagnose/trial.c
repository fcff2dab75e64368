#include "diagnose/trial.h"

#include <assert.h>
#include <string.h>

enum { MOST_OPS = 2000 }; /* for which a trial is the whole search; that takes seconds beyond */

typedef SBP_LIST(sbp_edit) edits;
typedef enum { LAYOUTS, ANY_FIT, BEST_FIT } trial_question;

sbp_culprit sbp_culprit_of(sbp_arena *arena, const sbp_assignment *given)
{
    const char *value = given->key->type == SBP_KEY_PINS
                            ? sbp_print(arena, "{\"%s\": \"%s\"}", given->text,
                                        sbp_layout_text(&given->layout).text)
                            : given->text;
    return (sbp_culprit){.where =
                             sbp_print(arena, "%s", given->is_flag ? "command line" : given->where),
                         .text = sbp_print(arena, "%s: %s", given->key->name, value),
                         .line = given->line};
}

static void add_key(sbp_trials *trials, const sbp_assignment *given)
{
    if (given && strcmp(given->text, "auto") != 0)
        *SBP_PUSH(trials->arena, trials->restrictions) =
            (sbp_restriction){.given = given, .culprit = sbp_culprit_of(trials->arena, given)};
}

sbp_trials sbp_trials_of(sbp_arena *arena, const sbp_plan_input *input)
{
    sbp_trials trials = {.arena = arena, .input = *input, .known.arena = arena};
    const sbp_by_key *keys = &input->config->given;
    sbp_assignments pins = sbp_config_pins(arena, input->config);
    sbp_assignments globs = sbp_globs_of(arena, keys->no_reshard);
    add_key(&trials, keys->strategy);
    for (int i = 0; i < pins.count + globs.count; i++) {
        const sbp_assignment *given = i < pins.count ? &pins.at[i] : &globs.at[i - pins.count];
        *SBP_PUSH(arena, trials.restrictions) = (sbp_restriction){
            .given = given, .glob = given->text, .culprit = sbp_culprit_of(arena, given)};
    }
    const sbp_assignment *const degrees[] = {
        keys->tp, keys->cp, keys->ep, keys->etp, keys->dp_shard, keys->context, keys->micro_batch};
    for (int k = 0; k < SBP_COUNT(degrees); k++)
        add_key(&trials, degrees[k]);
    if (!keys->mesh) /* which settles them */
        add_key(&trials, keys->stages);
    add_key(&trials, keys->interleave);
    add_key(&trials, keys->pipeline);
    add_key(&trials, keys->zero);
    add_key(&trials, keys->recompute);
    if (!input->graph) /* whose size is its own */
        add_key(&trials, keys->accumulation);
    return trials;
}

sbp_change sbp_change_none(const sbp_trials *trials)
{
    return (sbp_change){.lifted = SBP_NEW(trials->arena, bool, trials->restrictions.count)};
}

sbp_change sbp_change_copy(const sbp_trials *trials, const sbp_change *change)
{
    sbp_change copy = *change;
    copy.lifted = sbp_copy(trials->arena, change->lifted, (size_t)trials->restrictions.count);
    return copy;
}

static int find_edit(const sbp_change *change, bool is_pin, const char *key)
{
    int e = 0;
    while (e < change->edits &&
           (change->edit[e].is_pin != is_pin || strcmp(change->edit[e].key, key) != 0))
        e++;
    return e;
}

void sbp_change_edit(sbp_change *change, bool is_pin, const char *key, const char *value)
{
    int e = find_edit(change, is_pin, key);
    assert(e < SBP_MOST_EDITS);
    change->edit[e] = (sbp_edit){.is_pin = is_pin, .key = key, .value = value};
    change->edits += e == change->edits;
}

static const char *yaml_string(sbp_arena *arena, const char *text)
{
    char *quoted = sbp_alloc(arena, 2 * strlen(text) + 3, 1);
    char *out = quoted;
    for (*out++ = '"'; *text; *out++ = *text++)
        if (*text == '"' || *text == '\\')
            *out++ = '\\';
    *out = '"';
    return quoted;
}

static edits edits_of(const sbp_trials *trials, sbp_arena *arena, const sbp_change *change)
{
    edits list = {0};
    const char *globs = "";
    bool lifts_a_glob = false;
    for (int r = 0; r < trials->restrictions.count; r++) {
        const sbp_restriction *restriction = &trials->restrictions.at[r];
        const sbp_key *key = restriction->given->key;
        sbp_edit lift = {.is_pin = key->type == SBP_KEY_PINS,
                         .key = restriction->glob ? restriction->glob : key->name,
                         .value = "auto"};
        if (key->type == SBP_KEY_GLOBS && change->lifted[r])
            lifts_a_glob = true;
        else if (key->type == SBP_KEY_GLOBS)
            globs = sbp_join(arena, globs, ", ", yaml_string(arena, restriction->given->text));
        else if (change->lifted[r] && find_edit(change, lift.is_pin, lift.key) == change->edits)
            *SBP_PUSH(arena, list) = lift;
    }
    if (lifts_a_glob)
        *SBP_PUSH(arena, list) =
            (sbp_edit){.key = "parallel.no_reshard", .value = sbp_print(arena, "[%s]", globs)};
    for (int e = 0; e < change->edits; e++)
        *SBP_PUSH(arena, list) = change->edit[e];
    return list;
}

sbp_words sbp_change_flags(const sbp_trials *trials, const sbp_change *change)
{
    sbp_words flags = {0};
    edits list = edits_of(trials, trials->arena, change);
    for (int e = 0; e < list.count; e++) {
        *SBP_PUSH(trials->arena, flags) = list.at[e].is_pin ? "--pin" : "--set";
        *SBP_PUSH(trials->arena, flags) =
            sbp_print(trials->arena, "%s=%s", list.at[e].key, list.at[e].value);
    }
    return flags;
}

static void keep_infeasible(sbp_trial_result *out, sbp_arena *arena, const sbp_plan *plan)
{
    const sbp_infeasible *infeasible = &plan->space->infeasible;
    const sbp_op *op = &plan->request.graph->ops.at[infeasible->op];
    out->op = sbp_print(arena, "%s", op->name);
    out->cause = sbp_print(arena, "%s", infeasible->cause);
    for (int r = 0; r < infeasible->nearest.count; r++) {
        sbp_row row = infeasible->nearest.at[r];
        row.layout = SBP_COPY(arena, row.layout, row.operands);
        row.reason = sbp_print(arena, "%s", row.reason);
        *SBP_PUSH(arena, out->nearest) = row;
    }
}

/* Degrees name no one mesh. The first that is listed splits the least. */
static sbp_status take_simplest_scheme(sbp_request *request, sbp_arena *arena, sbp_error *err)
{
    const sbp_candidates listed = sbp_candidates_of(arena, arena, request);
    if (!listed.count)
        return SBP_OK;
    const sbp_request asked = *request;
    SBP_TRY(sbp_request_in(request, arena, &asked, &listed.at->parallel, err));
    request->strategy = listed.at->strategy;
    return SBP_OK;
}

static sbp_status run(sbp_trial_result *out, sbp_trials *trials, sbp_arena *scratch,
                      const edits *list, trial_question question, sbp_error *err)
{
    bool ignores_memory = question == LAYOUTS;
    sbp_config *config = sbp_config_copy(scratch, trials->input.config);
    for (const sbp_edit *e = list->at; e < SBP_END(*list); e++)
        SBP_TRY((e->is_pin ? sbp_config_pin : sbp_config_set)(config, e->key, e->value, err));
    sbp_plan_input input = trials->input;
    input.config = config;
    sbp_request request;
    sbp_plan *plan = NULL;
    out->warnings = sbp_warnings_in(trials->arena);
    sbp_status status = sbp_resolve_request(&request, &out->warnings, scratch, &input, err);
    out->is_rough = status == SBP_OK && (request.open.mesh || request.open.accumulation) &&
                    request.graph->ops.count > MOST_OPS;
    request.takes_any_fit = question == ANY_FIT && !out->is_rough;
    request.is_hasty = out->is_rough;
    if (status == SBP_OK && ignores_memory && request.has_degrees)
        status = take_simplest_scheme(&request, scratch, err);
    if (status == SBP_ERR_INFEASIBLE)
        out->shortfall.cause = sbp_print(scratch, "%s", sbp_no_room_text(&request.cluster).text);
    else if (status == SBP_OK)
        status = ignores_memory ? sbp_plan_as_asked(&plan, scratch, &request, err)
                                : sbp_plan_find(&plan, &out->shortfall, scratch, &request, err);
    if (out->shortfall.cause)
        out->shortfall.cause = sbp_print(trials->arena, "%s", out->shortfall.cause);
    out->cluster = request.cluster;
    out->mesh = request.mesh;
    out->has_experts = request.graph && sbp_graph_experts(request.graph);
    if (request.graph && !request.graph->is_imported)
        out->samples = sbp_graph_samples(request.graph) * request.accumulation;
    if (status == SBP_OK) {
        out->accumulation = plan->request.accumulation;
        out->step_ns = sbp_schedule_step_ns(&plan->schedule);
    } else if (ignores_memory && plan && plan->space && plan->space->infeasible.cause) {
        keep_infeasible(out, trials->arena, plan);
    }
    return status;
}

/* An answer that nothing fits came from a whole search, and so serves both questions of fit. */
static const sbp_trial_result *ask(sbp_trials *trials, const sbp_change *change,
                                   trial_question question)
{
    sbp_arena *scratch = sbp_arena_child(trials->arena);
    edits list = edits_of(trials, scratch, change);
    const char *key = question == LAYOUTS ? "layouts" : "all";
    for (int e = 0; e < list.count; e++)
        key = sbp_print(scratch, "%s\n%s=%s", key, list.at[e].key, list.at[e].value);
    void **known = sbp_name_slot(&trials->known, key);
    const sbp_trial_result *earlier = *known;
    if (!earlier || (earlier->is_any_fit && question == BEST_FIT)) {
        sbp_error err = {0};
        sbp_trial_result *outcome = SBP_NEW(trials->arena, sbp_trial_result, 1);
        outcome->status = run(outcome, trials, scratch, &list, question, &err);
        outcome->is_any_fit =
            question == ANY_FIT && outcome->status == SBP_OK && !outcome->is_rough;
        outcome->message = sbp_print(trials->arena, "%s", err.message);
        trials->ran_out |= outcome->status == SBP_ERR_NOMEM;
        *known = outcome;
    }
    sbp_arena_free(scratch);
    return *known;
}

const sbp_trial_result *sbp_try(sbp_trials *trials, const sbp_change *change, bool ignores_memory)
{
    return ask(trials, change, ignores_memory ? LAYOUTS : BEST_FIT);
}

const sbp_trial_result *sbp_try_any_fit(sbp_trials *trials, const sbp_change *change)
{
    return ask(trials, change, ANY_FIT);
}
