/* The constants of memory. The activations' factor follows what the runs allocated, and the slack
 * covers the most that any reserved. Then either moves as far as is needed to tell the runs that
 * ran out of memory from those that did not. */
#include <math.h>

#include "driver/fit/fit.h"

static const double least_factor = 0.25, most_factor = 4, most_slack = 0.6;
static const double grain = 1.002; /* between the values that are tried */
static const double outlier = 0.15;

static double peak_bytes(const sbp_fit *fit, const sbp_measured_run *run, double factor)
{
    const sbp_schedule *schedule = &run->plan->schedule;
    double most = 0;
    for (int s = 0; s < schedule->pipeline.stages; s++) {
        const int64_t *bytes = schedule->stage[s].bytes_for;
        double passing = (double)(bytes[SBP_USE_ACTIVATIONS] + bytes[SBP_USE_WORKING]);
        most = fmax(most, (double)schedule->stage[s].peak_bytes +
                              passing * (factor / fit->start[SBP_ACTIVATION_FACTOR] - 1));
    }
    return most;
}

static sbp_run_figures figures_of(const sbp_fit *fit, const sbp_measured_run *run,
                                  const double *constant)
{
    const sbp_cluster *cluster = &run->plan->request.cluster;
    double allocated = peak_bytes(fit, run, constant[SBP_ACTIVATION_FACTOR]);
    double reserved = allocated * (1 + constant[SBP_SLACK]);
    return (sbp_run_figures){
        .seconds = run->predicted.seconds,
        .allocated_bytes = allocated,
        .reserved_bytes = reserved,
        .is_out_of_memory = reserved > (double)(cluster->memory_bytes - cluster->reserved_bytes)};
}

/* What a run shows as it runs out of memory is only how far it got. */
static bool has_size(const sbp_measured_run *run)
{
    return !run->measured.is_out_of_memory &&
           (run->measured.allocated_bytes > 0 || run->measured.reserved_bytes > 0);
}

static bool tells_of_memory(const sbp_measured_run *run)
{
    return has_size(run) || run->measured.is_out_of_memory;
}

/* Of the tensors' size, as a logarithm. */
static double miss(const sbp_fit *fit, const sbp_measured_run *run, double factor)
{
    const sbp_run_figures *m = &run->measured;
    return log(peak_bytes(fit, run, factor) /
               (m->allocated_bytes > 0 ? m->allocated_bytes
                                       : m->reserved_bytes / (1 + fit->start[SBP_SLACK])));
}

/* The least sum of absolute errors. It stays where the runs hardly depend on it. */
static double best_factor(const sbp_fit *fit)
{
    static const double pull = 0.02;
    double best = 1;
    double least = INFINITY;
    for (int i = 0; least_factor * pow(grain, i) <= most_factor; i++) {
        double factor = least_factor * pow(grain, i);
        double sum = pull * fabs(log(factor / fit->start[SBP_ACTIVATION_FACTOR]));
        for (const sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++)
            sum += has_size(run) ? fabs(miss(fit, run, factor)) : 0;
        best = sum < least ? factor : best;
        least = fmin(least, sum);
    }
    return best;
}

static sbp_status fit_sizes(sbp_fit *fit, sbp_error *err)
{
    double factor = fit->constant[SBP_ACTIVATION_FACTOR] = best_factor(fit);
    double slack = 0;
    int reservations = 0;
    int sizes = 0;
    int outliers = 0;
    const sbp_measured_run *far = NULL;
    for (const sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++) {
        if (!has_size(run))
            continue;
        sizes++;
        if (fabs(miss(fit, run, factor)) > log1p(outlier)) {
            outliers++;
            far = run;
            sbp_warn(&fit->warnings,
                     "%s: its memory is far from the %s that the others suggest; check its keys "
                     "and units",
                     run->where, sbp_bytes_text(llround(peak_bytes(fit, run, factor))).text);
        } else if (run->measured.reserved_bytes > 0) {
            slack = fmax(slack, run->measured.reserved_bytes / peak_bytes(fit, run, factor) - 1);
            reservations++;
        }
    }
    if (far && 2 * outliers > sizes)
        return SBP_BAD_INPUT(err,
                             "%s: no sane constants give the memory of this run, which is planned "
                             "at %s, nor that of %d of the others; check the units, and each run's "
                             "micro-batch, ZeRO stage and recomputation",
                             far->where, sbp_bytes_text(far->plan->schedule.peak_bytes).text,
                             outliers - 1);
    /* Another run may reserve more than these did, so it takes several to lower the slack. */
    double least = fit->start[SBP_SLACK] / (reservations < SBP_FEWEST_RUNS ? 1 : 2);
    fit->constant[SBP_SLACK] = fmin(most_slack, fmax(least, slack));
    return SBP_OK;
}

static int wrong_verdicts(const sbp_fit *fit, const double *constant)
{
    int wrong = 0;
    for (const sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++)
        wrong += figures_of(fit, run, constant).is_out_of_memory != run->measured.is_out_of_memory;
    return wrong;
}

/* Moves a constant to the nearest value with the fewest wrong verdicts. The slack only rises. */
static void fit_verdicts(sbp_fit *fit, sbp_constant moved)
{
    double trial[SBP_CONSTANTS] = {[SBP_ACTIVATION_FACTOR] = fit->constant[SBP_ACTIVATION_FACTOR],
                                   [SBP_SLACK] = fit->constant[SBP_SLACK]};
    double from = trial[moved];
    int fewest = wrong_verdicts(fit, trial);
    for (int i = 1; fewest && pow(grain, i) < most_factor; i++)
        for (int sign = 1; sign >= (moved == SBP_SLACK ? 1 : -1); sign -= 2) {
            trial[moved] = moved == SBP_SLACK
                               ? fmin(most_slack, (1 + from) * pow(grain, i) - 1)
                               : fmin(most_factor, fmax(least_factor, from * pow(grain, sign * i)));
            int wrong = wrong_verdicts(fit, trial);
            fit->constant[moved] = wrong < fewest ? trial[moved] : fit->constant[moved];
            fewest = wrong < fewest ? wrong : fewest;
        }
}

sbp_status sbp_fit_memory(sbp_fit *fit, sbp_error *err)
{
    for (const sbp_measured_run *b = fit->runs.at; b < SBP_END(fit->runs); b++)
        for (const sbp_measured_run *a = fit->runs.at; a < b; a++)
            if (sbp_runs_are_alike(a, b) &&
                a->measured.is_out_of_memory != b->measured.is_out_of_memory)
                return SBP_BAD_INPUT(
                    err,
                    "%s contradicts run %d: they have the same plan, and only one ran out of "
                    "memory; add the key in which they differ, or remove one",
                    b->where, sbp_run_number(fit, a));
    int telling = sbp_distinct_runs(fit, tells_of_memory);
    bool has_sizes = sbp_distinct_runs(fit, has_size) > 0;
    fit->has_memory = telling >= SBP_FEWEST_RUNS || (telling && fit->timed);
    if (fit->has_memory && has_sizes) {
        SBP_TRY(fit_sizes(fit, err));
        fit_verdicts(fit, SBP_SLACK);
    }
    if (fit->has_memory)
        fit_verdicts(fit, SBP_ACTIVATION_FACTOR);
    for (sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++) {
        run->predicted = figures_of(fit, run, fit->constant);
        if (run->predicted.is_out_of_memory != run->measured.is_out_of_memory)
            sbp_warn(&fit->warnings,
                     "%s %s, and sbp still expects %s of its %s; check its keys and cluster.memory",
                     run->where, run->measured.is_out_of_memory ? "ran out of memory" : "ran",
                     sbp_bytes_text(llround(run->predicted.reserved_bytes) +
                                    run->plan->request.cluster.reserved_bytes)
                         .text,
                     sbp_bytes_text(run->plan->request.cluster.memory_bytes).text);
    }
    return SBP_OK;
}
