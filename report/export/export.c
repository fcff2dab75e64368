/* What all exports share: their heading, and their warnings. */
#include <strings.h>

#include "report/export/dialect.h"

/* Names come from a file, so none may end its comment. */
static void write_line(FILE *out, const char *prefix, const char *text)
{
    fputs(prefix, out);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++)
        putc(*c < ' ' ? '?' : *c, out);
    putc('\n', out);
}

static void write_notes(const sbp_export *e, FILE *out, const char *prefix)
{
    for (int i = 0; i < e->warnings.count; i++)
        write_line(out, prefix, e->warnings.at[i]);
    for (int i = 0; i < e->not_carried.count; i++)
        write_line(out, prefix, sbp_print(e->arena, "not carried: %s", e->not_carried.at[i]));
    if (e->not_carried.count)
        write_line(out, prefix,
                   sbp_print(e->arena, "so the predicted step of %s, in %s, no longer holds",
                             sbp_duration_text((double)e->plan->step_ns).text,
                             sbp_bytes_text(e->plan->peak_bytes).text));
}

static void write_code(const sbp_export *e)
{
    const sbp_saved_plan *plan = e->plan;
    fprintf(e->out, "# Made by sbp export, from a plan with %s.\n",
            sbp_parallel_text(&plan->parallel, &plan->pipeline).text);
    write_notes(e, e->out, "# - ");
    e->exporter->write_code(e);
}

static void write_json(const sbp_export *e)
{
    sbp_json json = {.file = e->out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_json_string(&json, "framework", e->name);
    sbp_plan_write_parallel(&json, &e->plan->parallel, &e->plan->pipeline);
    sbp_json_strings(&json, "warnings", e->warnings);
    sbp_json_strings(&json, "not_carried", e->not_carried);
    e->exporter->write_members(e, &json);
    sbp_json_close(&json, '}');
}

/* A framework that can be launched has two names. */
static sbp_status find_exporter(sbp_export *e, const char *name, sbp_error *err)
{
    static const sbp_dialect *const dialects[] = {&sbp_torch_dialect, &sbp_jax_dialect,
                                                  &sbp_oneflow_dialect};
    SBP_LIST(sbp_export) all = {0};
    for (int d = 0; d < SBP_COUNT(dialects); d++)
        *SBP_PUSH(e->arena, all) = (sbp_export){
            .name = dialects[d]->name, .exporter = &sbp_export_dialect, .dialect = dialects[d]};
    const sbp_framework *framework = NULL;
    for (int f = 0; (framework = sbp_framework_at(f)); f++)
        for (int nearest = 0; nearest < 2 && framework->launch; nearest++)
            *SBP_PUSH(e->arena, all) = (sbp_export){
                .name = sbp_print(e->arena, nearest ? "%s-nearest" : "%s", framework->name),
                .exporter = &sbp_export_launch,
                .framework = framework,
                .takes_nearest = nearest};
    sbp_text known = {0};
    int plain = (all.count + SBP_COUNT(dialects)) / 2;
    for (int i = 0, shown = 0; i < all.count; i++) {
        if (!all.at[i].takes_nearest)
            sbp_text_add_option(&known, shown++, plain, all.at[i].name);
        if (strcasecmp(name, all.at[i].name) == 0) {
            all.at[i].arena = e->arena;
            *e = all.at[i];
            return SBP_OK;
        }
    }
    return SBP_BAD_INPUT(err, "there is no export to \"%s\"; use %s", name, known.text);
}

static sbp_status export_to(sbp_export *e, FILE *out, FILE *warnings, const sbp_saved_plan *plan,
                            const char *name, sbp_format format, sbp_error *err)
{
    SBP_TRY(find_exporter(e, name, err));
    e->out = out;
    e->plan = plan;
    SBP_TRY_AT(e->plan->name, e->exporter->study(e, err), err);
    (format == SBP_FORMAT_JSON ? write_json : write_code)(e);
    if (warnings)
        write_notes(e, warnings, "");
    return sbp_file_finish(e->out, err);
}

sbp_status sbp_saved_plan_export(FILE *out, FILE *warnings, const sbp_saved_plan *plan,
                                 const char *framework, sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    SBP_RETURN_WITH_SCRATCH(
        arena, err,
        export_to(&(sbp_export){.arena = arena}, out, warnings, plan, framework, format, err));
}
