/* Findings, for people and as JSON. */
#include <inttypes.h>
#include <string.h>

#include "diagnose/finding.h"
#include "driver/request.h"
#include "formats/file.h"
#include "formats/json/write.h"

enum { COLUMNS = 120, LABEL = 9, MOST_UNSOUND = 2, MOST_MISSING = 8 };

static const char *const verdicts[][2] = {
    [SBP_VERDICT_FALSE_ALARM] = {"false_alarm", "false alarm"},
    [SBP_VERDICT_HIDDEN_RESHARD] = {"hidden_reshard", "hidden reshard"},
    [SBP_VERDICT_FAILURE] = {"failure", "failure"},
    [SBP_VERDICT_UNKNOWN] = {"unknown", "unknown"}};

/* How much of a line fits beside the labels. Code breaks only between arguments. */
static int fitting_length(const char *text, int length, int room, bool is_code, int *depth)
{
    int fits = length;
    bool is_quoted = false;
    for (int i = 0, open = *depth; length > room && i < length && (i <= room || fits == length);
         i++) {
        is_quoted ^= is_code && (text[i] == '"' || text[i] == '\'');
        open += !is_quoted * ((strchr("([", text[i]) != NULL) - (strchr(")]", text[i]) != NULL));
        if (i && text[i] == ' ' && (!is_code || (open && !is_quoted && text[i - 1] == ','))) {
            fits = i;
            *depth = open;
        }
    }
    return fits;
}

static void write_line(FILE *out, const char *label, const char *text, int length, bool is_code)
{
    for (int indent = 0, depth = 0; length > 0; label = "", indent = is_code ? 4 : 0) {
        int fits = fitting_length(text, length, COLUMNS - LABEL - 2 - indent, is_code, &depth);
        fprintf(out, "  %-*s%.*s\n", LABEL + indent, label, fits, text);
        text += fits + 1;
        length -= fits + 1;
    }
}

/* Writes `text` beside its label, with a new line after each `separator`'s first character. Code
 * has no label. */
static void write_entry(FILE *out, const char *label, const char *text, const char *separator)
{
    bool is_code = !label;
    for (const char *end = NULL; text; label = "", text = end ? end + strlen(separator) : NULL) {
        end = strstr(text, separator);
        int length = end ? (int)(end - text) + (*separator == '.') : (int)strlen(text);
        write_line(out, label ? label : "", text, length, is_code);
    }
}

static void write_rows(FILE *out, sbp_arena *arena, const char *label, const sbp_row_list *rows,
                       int most)
{
    for (int r = 0; r < rows->count && r < most; r++)
        write_entry(
            out, r ? "" : label,
            sbp_print(arena, "%s, but %s", sbp_row_text(arena, &rows->at[r]), rows->at[r].reason),
            "\n");
    if (rows->count > most)
        fprintf(out, "  %*sand %d more; --json lists all\n", LABEL, "", rows->count - most);
}

static void write_missing(FILE *out, sbp_arena *arena, const sbp_row_list *rows)
{
    const char *list = "";
    for (int r = 0; r < rows->count && r < MOST_MISSING; r++)
        list = sbp_join(arena, list, "; ",
                        sbp_row_part_text(arena, &rows->at[r], 0, rows->at[r].inputs));
    if (rows->count)
        write_entry(out, "Missing",
                    sbp_print(arena, "%d valid candidate%s, for inputs of\n%s%s", rows->count,
                              rows->count == 1 ? "" : "s", list,
                              rows->count > MOST_MISSING ? "; --json lists all" : ""),
                    "\n");
}

static void write_body(FILE *out, sbp_arena *arena, const sbp_finding *f)
{
    bool has_stop = *f->cause && strchr(".!?", f->cause[strlen(f->cause) - 1]);
    write_entry(out, "Cause", sbp_print(arena, "%s%s", f->cause, has_stop ? "" : "."),
                f->line && !f->conflict.count && !f->framework ? "\n" : ". ");
    for (int c = 0; c < f->conflict.count; c++)
        fprintf(out, "  %-*s%s: %s\n", LABEL, c ? "" : "Conflict", f->conflict.at[c].where,
                f->conflict.at[c].text);
    if (!f->framework) /* the fixes for a log say as much */
        write_rows(out, arena, "Nearest", &f->nearest, SBP_MOST_NEAREST);
    write_rows(out, arena, "Unsound", &f->invalid, MOST_UNSOUND);
    write_missing(out, arena, &f->missing);
    for (int x = 0; x < f->fixes.count; x++) {
        const sbp_fix *fix = &f->fixes.at[x];
        write_entry(out, sbp_print(arena, "Fix %d", x + 1), fix->text, "\n");
        if (fix->code)
            write_entry(out, NULL, fix->code, "\n");
    }
    for (int n = 0; n < f->notes.count; n++)
        write_entry(out, n ? "" : "Note", f->notes.at[n], "\n");
}

/* Repeated layers give the same finding under many names. They are told once. */
typedef struct {
    const sbp_finding *first;
    const char *second_op;
    int others;
} alike;

static void write_alike(FILE *out, sbp_arena *arena, const alike *group)
{
    const sbp_finding *f = group->first;
    fprintf(out, "%s%s%s", f->op ? f->op : "", f->op ? ": " : "", verdicts[f->verdict][1]);
    if (f->count > 1)
        fprintf(out, ", %" PRId64 " times", f->count);
    if (f->line && !f->conflict.count)
        fprintf(out, ", %s line %" PRId64, f->count > 1 ? "first at" : "at", f->line);
    fputc('\n', out);
    if (group->others)
        fprintf(out, "  %-*s%s%s\n", LABEL, "Likewise", group->second_op,
                group->others > 1
                    ? sbp_print(arena, " and %d more; --json lists all", group->others - 1)
                    : "");
    write_body(out, arena, f);
}

static void write_text(FILE *out, sbp_arena *arena, const sbp_findings *findings)
{
    static const sbp_verdict order[] = {SBP_VERDICT_FAILURE, SBP_VERDICT_UNKNOWN,
                                        SBP_VERDICT_HIDDEN_RESHARD, SBP_VERDICT_FALSE_ALARM};
    sbp_map known = {.arena = arena};
    alike *groups = SBP_NEW(arena, alike, findings->list.count);
    int count = 0;
    for (int i = 0; i < findings->list.count; i++) {
        const sbp_finding *f = &findings->list.at[i];
        const char *key =
            sbp_print(arena, "%d %d %d %s %s", f->op ? -1 : i, f->invalid.count, f->missing.count,
                      f->cause, f->fixes.count ? f->fixes.at[0].text : "");
        void **slot = sbp_name_slot(&known, key);
        alike *group = *slot;
        if (!group) {
            groups[count].first = f;
            *slot = &groups[count++];
        } else if (!group->others++) {
            group->second_op = f->op;
        }
    }
    if (!count)
        fprintf(out, "%s\n", findings->if_none);
    for (int v = 0, written = 0; v < SBP_COUNT(order); v++)
        for (int g = 0; g < count; g++)
            if (groups[g].first->verdict == order[v]) {
                fputs(written++ ? "\n" : "", out);
                write_alike(out, arena, &groups[g]);
            }
}

sbp_status sbp_findings_raise(const sbp_findings *findings, sbp_error *err)
{
    const sbp_finding *f = &findings->list.at[0];
    const char *text = f->cause;
    for (int c = 0; c < f->conflict.count; c++)
        text = sbp_print(findings->arena, "%s\n  %-*s%s: %s", text, LABEL, c ? "" : "Conflict",
                         f->conflict.at[c].where, f->conflict.at[c].text);
    for (int n = 0; n < f->notes.count; n++)
        text = sbp_print(findings->arena, "%s\n  %-*s%s", text, LABEL, "Note", f->notes.at[n]);
    for (int x = 0; x < f->fixes.count; x++) {
        const char *more = sbp_print(findings->arena, "%s\n  Fix %-*d%s\n  %*s%s", text, LABEL - 4,
                                     x + 1, f->fixes.at[x].text, LABEL, "", f->fixes.at[x].code);
        if (strlen(more) < sizeof err->message)
            text = more;
    }
    return SBP_FAIL(err, SBP_ERR_INFEASIBLE, "%s", text);
}

static void json_count(sbp_json *json, const char *key, int64_t count, bool is_known)
{
    if (is_known)
        sbp_json_integer(json, key, count);
    else
        sbp_json_word(json, key, "null");
}

static void json_fixes(sbp_json *json, sbp_arena *arena, const sbp_finding *f)
{
    sbp_json_open(json, "fixes", '[');
    for (const sbp_fix *fix = f->fixes.at; fix < SBP_END(f->fixes); fix++)
        sbp_json_string(json, NULL,
                        fix->code ? sbp_print(arena, "%s: %s", fix->text, fix->code) : fix->text);
    sbp_json_close(json, ']');
    sbp_json_open(json, "fix_details", '[');
    for (const sbp_fix *fix = f->fixes.at; fix < SBP_END(f->fixes); fix++) {
        sbp_json_open(json, NULL, '{');
        if (fix->flags.count) {
            sbp_json_strings(json, "flags", fix->flags);
            sbp_json_seconds(json, "step_seconds", fix->step_ns);
        } else {
            sbp_json_string(json, "code", fix->code);
            json_count(json, "bytes", fix->traffic_bytes, fix->traffic_bytes >= 0);
        }
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
}

static void json_finding(sbp_json *json, sbp_arena *arena, const sbp_finding *f)
{
    sbp_json_open(json, NULL, '{');
    sbp_json_string(json, "op", f->op);
    sbp_json_string(json, "framework", f->framework);
    sbp_json_integer(json, "count", f->count);
    json_count(json, "line", f->line, f->line > 0);
    sbp_json_string(json, "verdict", verdicts[f->verdict][0]);
    sbp_json_string(json, "cause", f->cause);
    json_count(json, "wasted_bytes", f->wasted_bytes, f->wasted_bytes > 0);
    sbp_json_open(json, "conflict", '[');
    for (const sbp_culprit *c = f->conflict.at; c < SBP_END(f->conflict); c++) {
        sbp_json_open(json, NULL, '{');
        sbp_json_string(json, "setting", c->text);
        sbp_json_string(json, "where", c->where);
        json_count(json, "line", c->line, c->line > 0);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
    json_fixes(json, arena, f);
    sbp_json_rows(json, "nearest_candidates", &f->nearest);
    sbp_json_rows(json, "invalid_candidates", &f->invalid);
    sbp_json_rows(json, "missing_candidates", &f->missing);
    sbp_json_strings(json, "notes", f->notes);
    sbp_json_close(json, '}');
}

static sbp_status write_findings(FILE *out, const sbp_findings *findings, sbp_format format,
                                 sbp_arena *arena, sbp_error *err)
{
    if (format != SBP_FORMAT_JSON) {
        write_text(out, arena, findings);
        return sbp_file_finish(out, err);
    }
    sbp_json json = {.file = out, .broken_depth = 4};
    sbp_json_open(&json, NULL, '{');
    sbp_json_open(&json, "findings", '[');
    for (int i = 0; i < findings->list.count; i++)
        json_finding(&json, arena, &findings->list.at[i]);
    sbp_json_close(&json, ']');
    sbp_json_close(&json, '}');
    return sbp_file_finish(out, err);
}

sbp_status sbp_findings_write(FILE *out, const sbp_findings *findings, sbp_format format,
                              sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    SBP_RETURN_WITH_SCRATCH(scratch, err, write_findings(out, findings, format, scratch, err));
}
