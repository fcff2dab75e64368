/* What all exports share: their heading, and their warnings. */
#include "report/export/export.h"

#include <string.h>
#include <strings.h>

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
            sbp_parallel_text(&plan->frame, plan->pipeline.interleave).text);
    write_notes(e, e->out, "# - ");
    e->framework->write_code(e);
}

static void write_json(const sbp_export *e)
{
    sbp_json json = {.file = e->out, .broken_depth = 2};
    sbp_json_open(&json, NULL, '{');
    sbp_json_string(&json, "framework", e->framework->name);
    sbp_plan_write_parallel(&json, &e->plan->frame, e->plan->pipeline.interleave);
    sbp_json_strings(&json, "warnings", e->warnings);
    sbp_json_strings(&json, "not_carried", e->not_carried);
    e->framework->write_members(e, &json);
    sbp_json_close(&json, '}');
}

static sbp_status export_to(sbp_export *e, FILE *warnings, const char *name, sbp_format format,
                            sbp_error *err)
{
    static const sbp_framework *const all[] = {&sbp_export_torch, &sbp_export_jax,
                                               &sbp_export_oneflow, &sbp_export_megatron,
                                               &sbp_export_megatron_nearest};
    sbp_text known = {0};
    for (int f = 0; f < SBP_COUNT(all); f++) {
        sbp_text_add_option(&known, f, SBP_COUNT(all), all[f]->name);
        e->framework = strcasecmp(name, all[f]->name) == 0 ? all[f] : e->framework;
    }
    if (!e->framework)
        return SBP_BAD_INPUT(err, "there is no export to \"%s\"; use %s", name, known.text);
    SBP_TRY(sbp_error_at(e->plan->name, e->framework->study(e, err), err));
    (format == SBP_FORMAT_JSON ? write_json : write_code)(e);
    if (warnings)
        write_notes(e, warnings, "");
    return sbp_file_finish(e->out, err);
}

sbp_status sbp_saved_plan_export(FILE *out, FILE *warnings, const sbp_saved_plan *plan,
                                 const char *framework, sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, err,
              export_to(&(sbp_export){.out = out, .arena = arena, .plan = plan}, warnings,
                        framework, format, err));
    sbp_arena_free(arena);
    return status;
}
