#include "formats/json/write.h"

#include <inttypes.h>
#include <stdlib.h>

void sbp_json_quote(const sbp_json *json, const char *text)
{
    FILE *file = json->file;
    putc('"', file);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c == '"' || *c == '\\')
            putc('\\', file);
        if (*c < ' ' || (*c == '<' && json->is_in_html))
            fprintf(file, "\\u%04x", *c);
        else
            putc(*c, file);
    }
    putc('"', file);
}

static void begin_member(sbp_json *json, const char *key)
{
    if (json->follows)
        putc(',', json->file);
    if (json->depth > 0 && json->depth <= json->broken_depth)
        fprintf(json->file, "\n%*s", 2 * json->depth, "");
    else if (json->follows)
        putc(' ', json->file);
    if (key) {
        sbp_json_quote(json, key);
        fputs(": ", json->file);
    }
    json->follows = true;
}

void sbp_json_open(sbp_json *json, const char *key, char bracket)
{
    begin_member(json, key);
    putc(bracket, json->file);
    json->depth++;
    json->follows = false;
}

void sbp_json_close(sbp_json *json, char bracket)
{
    if (json->depth-- <= json->broken_depth && json->follows)
        fprintf(json->file, "\n%*s", 2 * json->depth, "");
    putc(bracket, json->file);
    json->follows = true;
    if (json->depth == 0)
        putc('\n', json->file);
}

void sbp_json_string(sbp_json *json, const char *key, const char *text)
{
    begin_member(json, key);
    if (text)
        sbp_json_quote(json, text);
    else
        fputs("null", json->file);
}

void sbp_json_integer(sbp_json *json, const char *key, int64_t value)
{
    begin_member(json, key);
    fprintf(json->file, "%" PRId64, value);
}

void sbp_json_seconds(sbp_json *json, const char *key, int64_t ns)
{
    begin_member(json, key);
    fprintf(json->file, "%s%lld.%09lld", ns < 0 ? "-" : "", llabs(ns) / 1000000000,
            llabs(ns) % 1000000000);
}

void sbp_json_integers(sbp_json *json, const char *key, const int64_t *values, int count)
{
    begin_member(json, key);
    putc('[', json->file);
    for (int i = 0; i < count; i++)
        fprintf(json->file, "%s%" PRId64, i ? ", " : "", values[i]);
    putc(']', json->file);
}

void sbp_json_strings(sbp_json *json, const char *key, sbp_words words)
{
    sbp_json_open(json, key, '[');
    for (int i = 0; i < words.count; i++)
        sbp_json_string(json, NULL, words.at[i]);
    sbp_json_close(json, ']');
}

void sbp_json_layout(sbp_json *json, const char *key, const sbp_layout *layout)
{
    sbp_json_string(json, key, sbp_layout_text(layout).text);
}

void sbp_json_word(sbp_json *json, const char *key, const char *word)
{
    begin_member(json, key);
    fputs(word, json->file);
}

static void write_step(sbp_json *json, const sbp_step *step)
{
    int64_t axes[SBP_MAX_AXES];
    int count = 0;
    for (int a = 0; a < step->from.axes; a++)
        if (sbp_has(step->axes, a))
            axes[count++] = a;
    sbp_json_open(json, NULL, '{');
    sbp_json_string(json, "collective", sbp_collective_name(step->collective));
    sbp_json_integers(json, "axes", axes, count);
    sbp_json_layout(json, "layout", &step->to);
    sbp_json_integer(json, "bytes", step->bytes);
    sbp_json_seconds(json, "seconds", step->ns);
    sbp_json_close(json, '}');
}

void sbp_json_steps(sbp_json *json, const sbp_route *route)
{
    sbp_json_open(json, "steps", '[');
    for (int s = 0; s < route->steps.count; s++)
        write_step(json, &route->steps.at[s]);
    sbp_json_close(json, ']');
}

void sbp_json_signature(sbp_json *json, const sbp_layout *layouts, int inputs, int operands,
                        const char *reason)
{
    for (int side = 0, o = 0; side < 2; side++) {
        sbp_json_open(json, side ? "outputs" : "inputs", '[');
        for (; o < (side ? operands : inputs); o++)
            sbp_json_layout(json, NULL, &layouts[o]);
        sbp_json_close(json, ']');
    }
    if (reason)
        sbp_json_string(json, "reason", reason);
}

void sbp_json_rows(sbp_json *json, const char *key, const sbp_row_list *rows)
{
    sbp_json_open(json, key, '[');
    for (int r = 0; r < rows->count; r++) {
        const sbp_row *row = &rows->at[r];
        sbp_json_open(json, NULL, '{');
        sbp_json_signature(json, row->layout, row->inputs, row->operands, row->reason);
        sbp_json_close(json, '}');
    }
    sbp_json_close(json, ']');
}
