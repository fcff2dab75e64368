/* Checks a log's candidates against our own signature engine. */
#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

#include "diagnose/logs/oneflow/oneflow.h"
#include "libsbp/op.h"
#include "planner/reshard/router.h"

/* Ops of OneFlow that are split as one of ours is. */
typedef struct {
    const char *ours;
    enum { AS_IT_IS, ELEMENTWISE, PRODUCT, RESHAPING } family;
    const char *globs[8]; /* then NULL */
} likeness;

static const likeness likenesses[] = {
    {.ours = "reshape",
     .family = RESHAPING,
     .globs = {"reshape", "flatten", "squeeze", "expand_dims"}},
    {.ours = "matmul",
     .family = PRODUCT,
     .globs = {"matmul", "matmul_grad_[ab]", "batch_matmul", "broadcast_matmul", "linear"}},
    {.ours = "add",
     .family = ELEMENTWISE,
     .globs = {"add", "add_n", "broadcast_add", "broadcast_sub"}},
    {.ours = "mul", .family = ELEMENTWISE, .globs = {"mul", "multiply", "broadcast_mul"}},
    {.ours = "scale", .family = ELEMENTWISE, .globs = {"scalar_mul", "identity"}},
    {.ours = "relu",
     .family = ELEMENTWISE,
     .globs = {"relu", "gelu", "silu", "tanh", "sigmoid", "*_update", "*_optimizer"}},
    {.ours = "softmax", .family = AS_IT_IS, .globs = {"softmax"}}};

static const likeness *likeness_of(const char *type)
{
    for (const likeness *like = likenesses; like < likenesses + SBP_COUNT(likenesses); like++)
        for (const char *const *glob = like->globs; *glob; glob++)
            if (fnmatch(*glob, type, 0) == 0)
                return like;
    return NULL;
}

bool sbp_audit_knows(const char *type)
{
    return likeness_of(type) != NULL;
}

/* The last part between dashes that is no number, without the numbers between its underscores. */
const char *sbp_oneflow_type(sbp_arena *arena, const char *name)
{
    const char *end = name + strlen(name);
    while (end > name && (isdigit((unsigned char)end[-1]) || end[-1] == '-'))
        end--;
    const char *at = end;
    while (at > name && !strchr("-.", at[-1]))
        at--;
    const char *type = "";
    for (size_t length = 0; at < end; at += length + 1) {
        length = (size_t)sbp_min((int64_t)strcspn(at, "_"), end - at);
        if (strspn(at, "0123456789") < length)
            type = sbp_join(arena, type, "_", sbp_print(arena, "%.*s", (int)length, at));
    }
    return type;
}

/* A message does not say whether a product transposes its inputs, so each way is a reading. */
static const char *product_rule(sbp_case *c, int reading)
{
    const char *a = reading & 1 ? "...km" : "...mk";
    const char *b = reading & 2 ? "...nk" : "...kn";
    bool b_is_first = c->incident->mismatch.inputs.at[0].name[0] == 'b';
    return sbp_print(c->scratch, "%s,%s->...mn", b_is_first ? b : a, b_is_first ? a : b);
}

static sbp_status bind(sbp_rule *rule, sbp_case *c, const likeness *like, int reading,
                       sbp_error *err)
{
    int inputs = c->incident->mismatch.inputs.count;
    const sbp_op_def *ours = NULL;
    SBP_TRY(sbp_op_find(&ours, like->ours, err));
    sbp_op_def def = *ours;
    if (like->family == PRODUCT && inputs == 2)
        def.rule.text = product_rule(c, reading);
    if (like->family == ELEMENTWISE) { /* of any number of inputs */
        const char *terms = "";
        for (int i = 0; i < inputs; i++)
            terms = sbp_join(c->scratch, terms, ",", "...");
        def.rule =
            (sbp_rule_text){.text = sbp_print(c->scratch, "%s->...", terms), .broadcasts = true};
        def.inputs = inputs;
        def.linear = def.linear ? (1U << inputs) - 1 : 0;
    }
    return sbp_op_bind(rule, &def, c->shapes, inputs, c->to, NULL, err);
}

typedef struct {
    sbp_case *c;
    const sbp_rule *rule;
    int operands;     /* that both sides have */
    sbp_map verdicts; /* row -> why it is rejected; "" if it is valid */
    sbp_map logged;
    sbp_row_list invalid, missing;
} audit;

static void **slot(const audit *a, sbp_map *map, const sbp_layout *layouts)
{
    int key[SBP_MAX_OPERANDS * SBP_MAX_AXES];
    size_t count = 0;
    for (int o = 0; o < a->operands; o++)
        for (int axis = 0; axis < a->c->mesh.axes; axis++)
            key[count++] = a->c->mesh.size[axis] > 1 ? layouts[o].on[axis] : SBP_BROADCAST;
    return sbp_map_slot(map, key, count * sizeof *key);
}

/* OneFlow has no empty shards, so it is right to leave those signatures out. */
static bool has_empty_shard(const audit *a, const sbp_signature *signature)
{
    for (int o = 0; o < a->operands; o++)
        if (sbp_has_empty_shard(&a->rule->shape[o], &a->c->mesh, &signature->layout[o]))
            return true;
    return false;
}

static void visit(void *context, const sbp_signature *signature, const char *rejection)
{
    audit *a = context;
    sbp_arena *arena = a->c->arena;
    void **verdict = slot(a, &a->verdicts, signature->layout);
    if (!*verdict || !rejection)
        *verdict = sbp_print(a->c->scratch, "%s", rejection ? rejection : "");
    if (!rejection && !*slot(a, &a->logged, signature->layout) && !has_empty_shard(a, signature))
        *SBP_PUSH(arena, a->missing) =
            (sbp_row){.inputs = a->rule->inputs,
                      .operands = a->operands,
                      .layout = SBP_COPY(arena, signature->layout, a->operands)};
}

static audit compare(sbp_case *c, const sbp_rule *rule, const sbp_row_list *rows)
{
    audit a = {.c = c,
               .rule = rule,
               .operands = (int)sbp_min(rule->operands, rows->at[0].operands),
               .verdicts.arena = c->scratch,
               .logged.arena = c->scratch};
    for (int r = 0; r < rows->count; r++)
        *slot(&a, &a.logged, rows->at[r].layout) = c;
    sbp_signatures_visit(rule, &c->mesh, true, visit, &a);
    for (int r = 0; r < rows->count; r++) {
        const char *verdict = *slot(&a, &a.verdicts, rows->at[r].layout);
        if (verdict && !*verdict)
            continue;
        sbp_row *row = SBP_PUSH(c->arena, a.invalid);
        *row = rows->at[r];
        row->reason = verdict ? sbp_print(c->arena, "%s", verdict)
                              : "with these shapes, the op on each shard does not give that output";
    }
    return a;
}

/* Notes what is lacking, if something is. */
static bool can_audit(sbp_case *c, const likeness *like, const sbp_row_list *rows)
{
    const sbp_layout split = sbp_layout_uniform(&c->mesh, 0);
    bool lacks_to = like && like->family == RESHAPING && !c->to;
    if (!like || c->incident->mismatch.inputs.count > SBP_MAX_INPUTS) {
        sbp_case_ask(c, "for the bytes");
        sbp_case_note(c, "the candidates were not checked: sbp has no rule for this op%s",
                      like ? "" : "; if it works as matmul, add or reshape does, say so with --op");
        return false;
    }
    sbp_case_ask(c, "to check the candidates and count bytes");
    if (lacks_to)
        sbp_case_note(c, "the log lacks the output's shape: give --to to check the candidates");
    if (__builtin_popcount(sbp_layout_axes(&split, 0)) > SBP_MAX_PLANNED_AXES) {
        sbp_case_note(c, "the candidates were not checked: the mesh has more than %d axes",
                      SBP_MAX_PLANNED_AXES);
        return false;
    }
    return c->shapes && !lacks_to && c->mesh.axes == rows->at[0].layout[0].axes;
}

void sbp_case_audit(sbp_case *c, const sbp_row_list *rows, bool rows_are_whole)
{
    static const char *const readings[] = {"neither input", "a", "b", "both inputs"};
    const likeness *like = likeness_of(c->type);
    if (!rows->count || c->skips_audit || !can_audit(c, like, rows))
        return;
    sbp_finding *finding = c->finding;
    sbp_error err = {0};
    int best = -1;
    for (int reading = like->family == PRODUCT ? 3 : 0; reading >= 0; reading--) {
        sbp_rule rule;
        if (bind(&rule, c, like, reading, &err) != SBP_OK)
            continue;
        audit a = compare(c, &rule, rows);
        if (best >= 0 &&
            a.invalid.count + a.missing.count > finding->invalid.count + finding->missing.count)
            continue;
        best = reading;
        finding->invalid = a.invalid;
        finding->missing = a.missing;
    }
    if (best < 0) {
        c->misfit = sbp_print(c->arena, "%s", err.message);
        return;
    }
    c->is_audited = rows_are_whole;
    if (like->family == PRODUCT)
        sbp_case_note(c, "read as a product that transposes %s, which suits the log best",
                      readings[best]);
    if (!rows_are_whole) {
        finding->missing.count = 0;
        sbp_case_note(c, "some candidates are cut off, so missing ones cannot be named");
    } else if (!finding->invalid.count && !finding->missing.count) {
        sbp_case_note(c, "checked: no candidate is unsound, and none is missing");
    }
}
