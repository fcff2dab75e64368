/* Lists an op's signatures. A mesh of 8 axes has millions, so each is written as it is found. */
#include <string.h>

#include "formats/file.h"
#include "formats/json/write.h"
#include "formats/op_text.h"
#include "libsbp/signature.h"

typedef struct {
    const sbp_rule *rule;
    sbp_json json;
    bool as_json;
    bool rejected; /* which kind is being written */
    int64_t count[2];
    int width[SBP_MAX_OPERANDS];
} signature_listing;

static void measure(void *context, const sbp_signature *signature, const char *rejection)
{
    signature_listing *l = context;
    l->count[rejection != NULL]++;
    for (int o = 0; o < l->rule->operands; o++) {
        int width = 0; /* of its text, without the cost of making that */
        for (int a = 0; a < signature->layout[o].axes; a++)
            width += sbp_is_split(signature->layout[o].on[a]) ? (int)strlen("S(0), ")
                                                              : (int)strlen("B, ");
        l->width[o] = (int)sbp_max(l->width[o], width);
    }
}

static void write_one(void *context, const sbp_signature *signature, const char *rejection)
{
    signature_listing *l = context;
    if ((rejection != NULL) != l->rejected)
        return;
    if (l->as_json) {
        sbp_json_open(&l->json, NULL, '{');
        sbp_json_signature(&l->json, signature->layout, l->rule->inputs, l->rule->operands,
                           rejection);
        sbp_json_close(&l->json, '}');
        return;
    }
    for (int o = 0; o < l->rule->operands; o++)
        fprintf(l->json.file, "%s%-*s", o == l->rule->inputs ? "  ->  " : "  ",
                o + 1 < l->rule->operands ? l->width[o] : 0,
                sbp_layout_text(&signature->layout[o]).text);
    fputc('\n', l->json.file);
    if (rejection)
        fprintf(l->json.file, "      %s\n", rejection);
}

static void write_text(signature_listing *l, const char *op, const sbp_mesh *mesh)
{
    FILE *out = l->json.file;
    sbp_signatures_visit(l->rule, mesh, true, measure, l);
    fputs(op, out);
    for (int o = 0; o < l->rule->operands; o++)
        fprintf(out, "%s%s", o == l->rule->inputs ? " -> " : " ",
                sbp_shape_text(&l->rule->shape[o]).text);
    fprintf(out, " on mesh %s\n", sbp_mesh_text(mesh).text);
    for (int kind = 0; kind < 2 && l->count[kind]; kind++) {
        l->rejected = kind;
        fprintf(out, "\n%s %s:\n", sbp_count_text(l->count[kind]).text,
                kind ? "rejected" : "valid");
        sbp_signatures_visit(l->rule, mesh, l->rejected, write_one, l);
    }
}

static sbp_status list(FILE *out, sbp_arena *arena, const char *op, const sbp_shape *inputs,
                       int input_count, const sbp_shape *to, const sbp_mesh *mesh,
                       sbp_format format, sbp_error *err)
{
    const sbp_op_def *def = NULL;
    sbp_attrs attrs;
    sbp_rule rule;
    SBP_TRY(sbp_mesh_check(mesh, err));
    SBP_TRY(sbp_op_parse(&def, &attrs, arena, NULL, op, err));
    SBP_TRY(sbp_op_bind(&rule, def, inputs, input_count, to, attrs.slot, err));
    signature_listing l = {.rule = &rule,
                           .json = {.file = out, .broken_depth = 2},
                           .as_json = format == SBP_FORMAT_JSON};
    if (!l.as_json) {
        write_text(&l, op, mesh);
        return sbp_file_finish(out, err);
    }
    sbp_json_open(&l.json, NULL, '{');
    for (int kind = 0; kind < 2; kind++) {
        l.rejected = kind;
        sbp_json_open(&l.json, kind ? "rejected" : "signatures", '[');
        sbp_signatures_visit(&rule, mesh, l.rejected, write_one, &l);
        sbp_json_close(&l.json, ']');
    }
    sbp_json_close(&l.json, '}');
    return sbp_file_finish(out, err);
}

sbp_status sbp_signatures_write(FILE *out, const char *op, const sbp_shape *inputs, int input_count,
                                const sbp_shape *to, const sbp_mesh *mesh, sbp_format format,
                                sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    SBP_RETURN_WITH_SCRATCH(arena, err,
                            list(out, arena, op, inputs, input_count, to, mesh, format, err));
}
