/* The constants of time. Each run keeps its schedule, whose instructions are scaled and simulated
 * again. The fit minimises a robust sum of the errors' logarithms, plus a pull towards the target's
 * own constants, which decides whatever the runs leave open. */
#include <math.h>
#include <stdlib.h>

#include "driver/fit/fit.h"

enum { FITTED = SBP_STEP_TIME + 1, MOST_ROUNDS = 25, MOST_HALVINGS = 5 };

static const double noise = 0.04;             /* an error beyond this counts less and less */
static const double most_between_twins = 1.5; /* the ratio of two runs that are alike */
static const double most_in_common = 10; /* the ratio by which most runs may miss their plans */
static const double outlier = 0.25, most_error = 0.35;

/* A constant moves by `spread` for each unit of its coordinate, and no further than `reach` units.
 * It is multiplied, or for those that start from 0 added to. The step's is in shortest steps. */
static const struct {
    double spread, reach;
    bool is_added;
} priors[FITTED] = {[SBP_KERNEL_FACTOR] = {0.3, 6},         [SBP_LINK_FACTOR] = {0.6, 4},
                    [SBP_NETWORK_FACTOR] = {0.7, 5},        [SBP_HOST_TIME] = {0.8, 4},
                    [SBP_HANDOVER_TIME] = {2e-3, 50, true}, [SBP_STEP_TIME] = {0.08, 12, true}};

typedef struct {
    double at[FITTED];
} trial_constants;

typedef struct {
    sbp_measured_run *run;
    int64_t (*ns)[2]; /* each instruction's own, and its cover */
} timed_run;

typedef struct {
    sbp_fit *fit;
    SBP_LIST(timed_run) runs;
    double shortest_seconds;
    int left_out; /* a run, or -1 */
} time_fit;

static double constant_at(const time_fit *f, const trial_constants *p, int c)
{
    static const double least_host_seconds = 4e-6; /* sbp's own has none to multiply */
    double start = f->fit->start[c];
    double move = priors[c].spread * p->at[c];
    if (priors[c].is_added)
        return start + move * (c == SBP_STEP_TIME ? f->shortest_seconds : 1);
    return (c == SBP_HOST_TIME ? fmax(start, least_host_seconds) : start) * exp(move);
}

static double predict(const time_fit *f, const timed_run *timed, const trial_constants *p)
{
    sbp_plan *plan = timed->run->plan;
    sbp_request request = plan->request;
    double scale[FITTED];
    for (int c = 0; c < FITTED; c++) {
        request.software.constant[c] = constant_at(f, p, c);
        scale[c] = exp(priors[c].spread * p->at[c]);
    }
    for (int i = 0; i < plan->schedule.instructions.count; i++) {
        sbp_instruction *in = &plan->schedule.instructions.at[i];
        const sbp_step *step = in->route ? &in->route->steps.at[in->step] : NULL;
        int by = !step || sbp_step_is_local(step)            ? SBP_KERNEL_FACTOR
                 : step->level + 1 == request.cluster.levels ? SBP_LINK_FACTOR
                                                             : SBP_NETWORK_FACTOR;
        in->ns = (int64_t)(scale[by] * (double)timed->ns[i][0]);
        in->cover_ns = (int64_t)(scale[SBP_KERNEL_FACTOR] * (double)timed->ns[i][1]);
    }
    sbp_arena *scratch = sbp_arena_child(f->fit->arena);
    sbp_schedule_time(&plan->schedule, scratch, &request);
    sbp_arena_free(scratch);
    plan->schedule.op_ns = NULL;
    return 1e-9 * (double)sbp_schedule_step_ns(&plan->schedule);
}

/* In units of the noise. */
static double miss(const time_fit *f, int r, const trial_constants *p)
{
    return log(predict(f, &f->runs.at[r], p) / f->runs.at[r].run->measured.seconds) / noise;
}

/* Student's t with 3 degrees of freedom, and a normal prior. */
static double misfit(const time_fit *f, const trial_constants *p)
{
    double sum = 0;
    for (int r = 0; r < f->runs.count; r++)
        sum += r == f->left_out ? 0 : 2 * log1p(pow(miss(f, r, p), 2) / 3);
    for (int c = 0; c < FITTED; c++)
        sum += p->at[c] * p->at[c] / 2;
    return sum;
}

static double within_reach(int c, double at)
{
    return fmin(priors[c].reach, fmax(priors[c].is_added ? 0 : -priors[c].reach, at));
}

/* Gauss and Newton's next point. Its small system is solved a coordinate at a time, in bounds. */
static trial_constants newton_step(const time_fit *f, const trial_constants *from)
{
    enum { SWEEPS = 200 };
    static const double nudge = 0.05;
    double curvature[FITTED][FITTED] = {0};
    double slope[FITTED] = {0};
    for (int r = 0; r < f->runs.count; r++) {
        if (r == f->left_out)
            continue;
        double here = miss(f, r, from);
        double weight = 4 / (3 + here * here);
        double change[FITTED];
        for (int c = 0; c < FITTED; c++) {
            trial_constants near = *from;
            near.at[c] += nudge;
            change[c] = (miss(f, r, &near) - here) / nudge;
            slope[c] += weight * here * change[c];
        }
        for (int c = 0; c < FITTED * FITTED; c++)
            curvature[c / FITTED][c % FITTED] += weight * change[c / FITTED] * change[c % FITTED];
    }
    trial_constants to = *from;
    for (int i = 0; i < SWEEPS * FITTED; i++) {
        int c = i % FITTED;
        double pull = slope[c] + to.at[c];
        for (int k = 0; k < FITTED; k++)
            pull += curvature[c][k] * (to.at[k] - from->at[k]);
        to.at[c] = within_reach(c, to.at[c] - pull / (curvature[c][c] + 1));
    }
    return to;
}

/* Moves `*p` downhill, and gives its misfit. */
static double descend(const time_fit *f, trial_constants *p)
{
    double best = misfit(f, p);
    for (int round = 0; round < MOST_ROUNDS; round++) {
        trial_constants to = newton_step(f, p);
        double found = misfit(f, &to);
        for (int halving = 0; found >= best && halving < MOST_HALVINGS; halving++) {
            for (int c = 0; c < FITTED; c++)
                to.at[c] = (to.at[c] + p->at[c]) / 2;
            found = misfit(f, &to);
        }
        if (found >= best)
            break;
        bool has_settled = best - found < 0.02;
        *p = to;
        best = found;
        if (has_settled)
            break;
    }
    return best;
}

static int compare_numbers(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_of(double *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, compare_numbers);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* The logarithm of the median of measured over planned. */
static double common_error(const time_fit *f)
{
    double ratios[SBP_MOST_RUNS];
    int count = 0;
    for (int r = 0; r < f->runs.count; r++)
        if (r != f->left_out)
            ratios[count++] =
                f->runs.at[r].run->measured.seconds / f->runs.at[r].run->unfitted_seconds;
    return log(median_of(ratios, count));
}

/* One start lays that on the kernels, and another has a slow host. */
static trial_constants best_point(const time_fit *f)
{
    double common = common_error(f) / priors[SBP_KERNEL_FACTOR].spread;
    trial_constants starts[] = {{.at[SBP_KERNEL_FACTOR] = within_reach(SBP_KERNEL_FACTOR, common)},
                                {.at[SBP_HOST_TIME] = 1.5}};
    double first = descend(f, &starts[0]);
    return starts[descend(f, &starts[1]) < first];
}

static bool is_timed(const sbp_measured_run *run)
{
    return run->measured.seconds > 0;
}

static sbp_status check_twins(const sbp_fit *fit, sbp_error *err)
{
    for (const sbp_measured_run *b = fit->runs.at; b < SBP_END(fit->runs); b++)
        for (const sbp_measured_run *a = fit->runs.at; a < b; a++)
            if (is_timed(a) && is_timed(b) && sbp_runs_are_alike(a, b) &&
                fabs(log(a->measured.seconds / b->measured.seconds)) > log(most_between_twins))
                return SBP_BAD_INPUT(err,
                                     "%s contradicts run %d: they have the same plan, and took %s "
                                     "and %s; add the key in which they differ, or remove one",
                                     b->where, sbp_run_number(fit, a),
                                     sbp_duration_text(1e9 * b->measured.seconds).text,
                                     sbp_duration_text(1e9 * a->measured.seconds).text);
    return SBP_OK;
}

static void add_timed_run(time_fit *f, sbp_measured_run *run)
{
    const sbp_schedule *schedule = &run->plan->schedule;
    timed_run *timed = SBP_PUSH(f->fit->arena, f->runs);
    timed->run = run;
    timed->ns = sbp_alloc(f->fit->arena, (size_t)schedule->instructions.count, sizeof *timed->ns);
    for (int i = 0; i < schedule->instructions.count; i++) {
        timed->ns[i][0] = schedule->instructions.at[i].ns;
        timed->ns[i][1] = schedule->instructions.at[i].cover_ns;
    }
    f->shortest_seconds = fmin(f->shortest_seconds, run->measured.seconds);
}

/* Among many runs one moves the fit little, so there it goes on from where all of them led. */
static void leave_each_out(time_fit *f, const trial_constants *of_all, const sbp_config *config)
{
    enum { FEW = 12 };
    for (f->left_out = 0; f->left_out < f->runs.count; f->left_out++) {
        if (config->progress)
            config->progress(
                config->progress_context,
                sbp_text_of("fitting without run %d of %d", f->left_out + 1, f->runs.count).text);
        trial_constants p = f->runs.count <= FEW ? best_point(f) : *of_all;
        if (f->runs.count > FEW)
            descend(f, &p);
        f->runs.at[f->left_out].run->left_out_seconds = predict(f, &f->runs.at[f->left_out], &p);
    }
}

static void find_errors(const time_fit *f)
{
    double errors[3][SBP_MOST_RUNS];
    for (int r = 0; r < f->runs.count; r++) {
        const sbp_measured_run *run = f->runs.at[r].run;
        const double seconds[] = {run->unfitted_seconds, run->predicted.seconds,
                                  run->left_out_seconds};
        for (int kind = 0; kind < SBP_COUNT(seconds); kind++)
            errors[kind][r] = fabs(seconds[kind] / run->measured.seconds - 1);
    }
    f->fit->unfitted_error = median_of(errors[0], f->runs.count);
    f->fit->fitted_error = median_of(errors[1], f->runs.count);
    f->fit->left_out_error = median_of(errors[2], f->runs.count);
}

static sbp_status judge(const time_fit *f, const trial_constants *p, const char *where,
                        sbp_error *err)
{
    sbp_fit *fit = f->fit;
    const sbp_measured_run *worst = NULL;
    double worst_error = 0;
    int outliers = 0;
    for (const timed_run *t = f->runs.at; t < SBP_END(f->runs); t++) {
        double error = fabs(log(t->run->predicted.seconds / t->run->measured.seconds));
        if (error > log1p(outlier)) {
            outliers++;
            sbp_warn(
                &fit->warnings,
                "%s took %s where the others suggest %s, so it counts for little; check its keys",
                t->run->where, sbp_duration_text(1e9 * t->run->measured.seconds).text,
                sbp_duration_text(1e9 * t->run->left_out_seconds).text);
        }
        if (!worst || error > worst_error) {
            worst = t->run;
            worst_error = error;
        }
    }
    if (worst && (fabs(p->at[SBP_KERNEL_FACTOR]) > 0.9 * priors[SBP_KERNEL_FACTOR].reach ||
                  fabs(common_error(f)) > log(most_in_common)))
        return SBP_BAD_INPUT(
            err,
            "%s: no sane constants give these steps: run %d took %s, and is planned at %s. Check "
            "the device, the batch, and that step_seconds is in seconds",
            where, sbp_run_number(fit, worst),
            sbp_duration_text(1e9 * worst->measured.seconds).text,
            sbp_duration_text(1e9 * worst->unfitted_seconds).text);
    if (worst && fit->left_out_error > most_error && 3 * outliers >= f->runs.count)
        return SBP_BAD_INPUT(err,
                             "%s: these runs contradict each other: a fit to the others misses a "
                             "run by %.0f%% in the median. Run %d is furthest, with %s where they "
                             "suggest %s. Check that each run's keys say all that differs",
                             where, 100 * fit->left_out_error, sbp_run_number(fit, worst),
                             sbp_duration_text(1e9 * worst->measured.seconds).text,
                             sbp_duration_text(1e9 * worst->left_out_seconds).text);
    return SBP_OK;
}

sbp_status sbp_fit_time(sbp_fit *fit, const sbp_config *config, sbp_error *err)
{
    time_fit f = {.fit = fit, .shortest_seconds = INFINITY, .left_out = -1};
    SBP_TRY(check_twins(fit, err));
    for (sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++) {
        run->predicted.seconds = is_timed(run) ? run->unfitted_seconds : 0;
        if (is_timed(run))
            add_timed_run(&f, run);
    }
    if (sbp_distinct_runs(fit, is_timed) < SBP_FEWEST_RUNS) {
        if (f.runs.count)
            sbp_warn(&fit->warnings, "the step is not fitted: that takes %d timed runs that differ",
                     SBP_FEWEST_RUNS);
        return SBP_OK;
    }
    const trial_constants p = best_point(&f);
    fit->timed = f.runs.count;
    for (int c = 0; c < FITTED; c++)
        fit->constant[c] = constant_at(&f, &p, c);
    leave_each_out(&f, &p, config);
    for (const timed_run *t = f.runs.at; t < SBP_END(f.runs); t++)
        t->run->predicted.seconds = predict(&f, t, &p);
    find_errors(&f);
    return judge(&f, &p, SBP_WHERE(config, runs), err);
}
