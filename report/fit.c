/* What sbp fit prints, and the file that it writes. */
#include "driver/fit/fit.h"

#include <math.h>
#include <string.h>

#include "formats/json/write.h"
#include "planner/frameworks/framework.h"

static const char *name_of(int constant)
{
    return strchr(sbp_constant_keys[constant]->name, '.') + 1;
}

/* To four digits. The slack is rounded up, so that the runs that it was to cover stay covered. */
static sbp_text rounded(double value, bool is_up)
{
    double unit = value > 1e-9 ? pow(10, 3 - floor(log10(value))) : 0;
    return sbp_number_text(unit > 0 ? (is_up ? ceil : round)(value * unit) / unit : 0);
}

static sbp_text constant_text(const double *constant, int c)
{
    return rounded(constant[c], c == SBP_SLACK && constant[c] != round(1e3 * constant[c]) / 1e3);
}

static bool is_time(int constant)
{
    return sbp_constant_keys[constant]->dimension == SBP_IN_SECONDS;
}

static sbp_text shown(const double *constant, int c)
{
    return is_time(c) && constant[c] > 0 ? sbp_duration_text(1e9 * constant[c])
                                         : constant_text(constant, c);
}

static bool is_fitted(const sbp_fit *fit, int constant)
{
    return constant <= SBP_STEP_TIME ? fit->timed > 0 : fit->has_memory;
}

sbp_status sbp_fit_write_software(FILE *out, const sbp_fit *fit, sbp_error *err)
{
    fprintf(out,
            "# Made by sbp fit, for the key software.from.\nsoftware:\n  "
            "fitted_for: %s\n",
            fit->framework->name);
    if (fit->device)
        fprintf(out, "  fitted_on: %s\n", fit->device);
    if (fit->timed)
        fprintf(out, "  fitted_runs: %d\n  error: %s\n", fit->timed,
                rounded(fit->left_out_error, false).text);
    for (int i = 0; i < fit->kept.count; i++)
        fprintf(out, "  %s\n", fit->kept.at[i]);
    for (int c = 0; c < SBP_CONSTANTS; c++)
        fprintf(out, "  %s: %s%s\n", name_of(c), constant_text(fit->constant, c).text,
                is_time(c) ? "s" : "");
    return sbp_file_finish(out, err);
}

static void print_steps(FILE *out, const sbp_fit *fit)
{
    fputs("run   measured  predicted    error  left out  unfitted  plan\n", out);
    for (const sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++) {
        double seconds = run->measured.seconds;
        if (seconds > 0)
            fprintf(out, "%3d %10s %10s %+7.1f%% %+8.1f%% %+8.1f%%  %s\n", sbp_run_number(fit, run),
                    sbp_duration_text(1e9 * seconds).text,
                    sbp_duration_text(1e9 * run->predicted.seconds).text,
                    100 * (run->predicted.seconds / seconds - 1),
                    100 * (run->left_out_seconds / seconds - 1),
                    100 * (run->unfitted_seconds / seconds - 1),
                    sbp_scheme_text(&run->plan->scheme).text);
    }
    fprintf(out,
            "\nLeave-one-out error: %.1f%% in the median. Expect that of runs like these.\n"
            "The fit misses its own runs by %.1f%%; before it, the error was %.1f%%.\n\n",
            100 * fit->left_out_error, 100 * fit->fitted_error, 100 * fit->unfitted_error);
}

static sbp_text size_text(double bytes)
{
    return bytes > 0 ? sbp_bytes_text(llround(bytes)) : sbp_text_of("-");
}

static void print_sizes(FILE *out, const sbp_fit *fit)
{
    fputs("run  allocated  predicted   reserved  predicted     ran  predicted  plan\n", out);
    for (const sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++)
        fprintf(out, "%3d %10s %10s %10s %10s %7s %10s  %s\n", sbp_run_number(fit, run),
                size_text(run->measured.allocated_bytes).text,
                size_text(run->predicted.allocated_bytes).text,
                size_text(run->measured.reserved_bytes).text,
                size_text(run->predicted.reserved_bytes).text,
                run->measured.is_out_of_memory ? "no" : "yes",
                run->predicted.is_out_of_memory ? "no" : "yes",
                sbp_scheme_text(&run->plan->scheme).text);
    fputc('\n', out);
}

static void print_fit(FILE *out, const sbp_fit *fit)
{
    fprintf(out, "%s, fitted to %d runs%s%s\n\n", fit->framework->title, fit->runs.count,
            fit->device ? " on " : "", fit->device ? fit->device : "");
    if (fit->timed && fit->timed < fit->runs.count)
        fprintf(out, "%d of them are timed:\n", fit->timed);
    if (fit->timed)
        print_steps(out, fit);
    if (fit->has_memory)
        print_sizes(out, fit);
    fputs("constant               fitted     before\n", out);
    for (int c = 0; c < SBP_CONSTANTS; c++)
        if (is_fitted(fit, c))
            fprintf(out, "%-18s %10s %10s\n", name_of(c), shown(fit->constant, c).text,
                    shown(fit->start, c).text);
}

static void write_number(sbp_json *json, const char *key, double value, bool is_known)
{
    sbp_json_word(json, key, is_known ? sbp_number_text(value).text : "null");
}

static void write_figures(sbp_json *json, const char *key, const sbp_run_figures *figures)
{
    sbp_json_open(json, key, '{');
    write_number(json, "step_seconds", figures->seconds, figures->seconds > 0);
    write_number(json, "allocated", round(figures->allocated_bytes), figures->allocated_bytes > 0);
    write_number(json, "reserved", round(figures->reserved_bytes), figures->reserved_bytes > 0);
    sbp_json_word(json, "out_of_memory", figures->is_out_of_memory ? "true" : "false");
    sbp_json_close(json, '}');
}

static void write_fit(FILE *out, const sbp_fit *fit)
{
    sbp_json json = {.file = out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_json_string(&json, "target", fit->framework->name);
    write_number(&json, "leave_one_out_error", fit->left_out_error, fit->timed);
    write_number(&json, "fitted_error", fit->fitted_error, fit->timed);
    write_number(&json, "unfitted_error", fit->unfitted_error, fit->timed);
    sbp_json_open(&json, "constants", '{');
    for (int c = 0; c < SBP_CONSTANTS; c++)
        sbp_json_word(&json, name_of(c), constant_text(fit->constant, c).text);
    sbp_json_close(&json, '}');
    sbp_json_open(&json, "runs", '[');
    for (const sbp_measured_run *run = fit->runs.at; run < SBP_END(fit->runs); run++) {
        sbp_json_open(&json, NULL, '{');
        sbp_json_string(&json, "scheme", sbp_scheme_text(&run->plan->scheme).text);
        write_figures(&json, "measured", &run->measured);
        write_figures(&json, "predicted", &run->predicted);
        write_number(&json, "left_out_seconds", run->left_out_seconds, run->left_out_seconds > 0);
        write_number(&json, "unfitted_seconds", run->unfitted_seconds, true);
        sbp_json_close(&json, '}');
    }
    sbp_json_close(&json, ']');
    sbp_json_strings(&json, "warnings", fit->warnings.lines);
    sbp_json_close(&json, '}');
}

sbp_status sbp_fit_write(FILE *out, const sbp_fit *fit, sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    (format == SBP_FORMAT_JSON ? write_fit : print_fit)(out, fit);
    return sbp_file_finish(out, err);
}
