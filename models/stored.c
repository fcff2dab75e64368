#include "models/stored.h"

#include <inttypes.h>

#include "formats/file.h"
#include "models/families/decoder.h"

sbp_file_form sbp_form_as_it_is(sbp_arena *arena, const char *name, const sbp_shape *shape)
{
    sbp_file_form form = {.shape = *shape};
    *SBP_PUSH(arena, form.parts) = (sbp_file_part){name, *shape};
    return form;
}

sbp_file_run sbp_form_locate(const sbp_file_form *form, int64_t index)
{
    const int64_t *extent = form->shape.extent;
    if (!form->sections)
        return (sbp_file_run){.first = index, .count = sbp_shape_elements(&form->shape) - index};
    int64_t inner = 1;
    for (int d = form->dim + 1; d < form->shape.dims; d++)
        inner *= extent[d];
    int64_t each = form->section[0] + form->section[1] + form->section[2];
    int64_t outer = index / (inner * extent[form->dim]);
    int64_t group = index / inner % extent[form->dim] / each;
    int64_t at = index % (inner * each);
    int64_t before = 0;
    int s = 0;
    for (; at >= form->section[s] * inner; s++) {
        at -= form->section[s] * inner;
        before += form->section[s] * (extent[form->dim] / each);
    }
    sbp_file_run run = {.first = group * form->section[s] * inner + at,
                        .count = form->section[s] * inner - at};
    if (form->is_apart)
        run.part = (int)outer * form->sections + s;
    else
        run.first += (outer * extent[form->dim] + before) * inner;
    return run;
}

/* Whether the tensor has a row or a column for each of the module's outputs. */
static bool is_of(sbp_arena *arena, const char *name, const char *module)
{
    static const char *const endings[] = {"", ".weight", ".bias", ".lora_B.weight"};
    for (int e = 0; e < SBP_COUNT(endings); e++)
        if (sbp_lora_names(sbp_print(arena, "%s%s", module, endings[e]), name))
            return true;
    return false;
}

static void set_sections(sbp_file_form *form, int dim, int64_t first, int64_t second, int64_t third)
{
    form->dim = dim;
    form->sections = 1 + (second > 0) + (third > 0);
    memcpy(form->section, (int64_t[]){first, second, third}, sizeof form->section);
}

static sbp_file_form in_memory(sbp_arena *arena, const sbp_model *model, const sbp_tensor *t)
{
    const sbp_model_facts *m = &model->facts;
    sbp_file_form form = sbp_form_as_it_is(arena, t->name, &t->shape);
    int64_t depth = m->head_depth;
    if (is_of(arena, t->name, "c_attn"))
        set_sections(&form, sbp_model_adds(model, t) ? 0 : t->shape.dims - 1, depth, depth, depth);
    else if (m->names && m->names->stores_queries_first && is_of(arena, t->name, m->names->qkv))
        set_sections(&form, 0, m->heads / m->key_value_heads * depth, depth, depth);
    else if (!m->experts.are_transposed && is_of(arena, t->name, "gate_up_proj"))
        set_sections(&form, t->shape.dims == 3, 1, 1, 0);
    return form;
}

/* `name` with its first `old` replaced. */
static const char *replaced(sbp_arena *arena, const char *name, const char *old, const char *with)
{
    const char *at = strstr(name, old);
    return at ? sbp_print(arena, "%.*s%s%s", (int)(at - name), name, with, at + strlen(old)) : name;
}

static sbp_file_form renamed(sbp_arena *arena, sbp_file_form form, const char *old,
                             const char *with)
{
    form.parts.at = SBP_COPY(arena, form.parts.at, form.parts.count);
    for (sbp_file_part *part = form.parts.at; part < SBP_END(form.parts); part++)
        part->name = replaced(arena, part->name, old, with);
    return form;
}

static sbp_file_form by_expert(sbp_arena *arena, sbp_file_form form, const char *const modules[3])
{
    const char *name = form.parts.at[0].name;
    const int64_t *extent = form.shape.extent;
    if (!form.sections) {
        set_sections(&form, 1, extent[1], 0, 0);
        modules += 2;
    }
    form.is_apart = true;
    memset(&form.parts, 0, sizeof form.parts);
    for (int64_t e = 0; e < extent[0]; e++)
        for (int s = 0; s < form.sections; s++)
            *SBP_PUSH(arena, form.parts) =
                (sbp_file_part){sbp_print(arena, "%.*s.%" PRId64 ".%s.weight",
                                          (int)(strrchr(name, '.') - name), name, e, modules[s]),
                                {2, {extent[1] / form.sections, extent[2]}}};
    return form;
}

/* PEFT wraps the experts' module once for each parameter, the down projection's outermost. Its A is
 * (experts * rank, in), and its B (out, rank * experts). */
static sbp_file_form as_adapter(sbp_arena *arena, const sbp_graph *graph, sbp_file_form form)
{
    sbp_file_part *part = form.parts.at;
    const int64_t *extent = part->shape.extent;
    const char *down = replaced(arena, part->name, ".gate_up_proj.", ".down_proj.");
    if (part->shape.dims == 3) {
        bool is_inner = down != part->name && sbp_graph_find(graph, down) >= 0;
        form.has_experts_last = strstr(down, ".lora_B.");
        if (form.has_experts_last) {
            form.shape = (sbp_shape){3, {extent[1], extent[2], extent[0]}};
            form.dim = 0;
        }
        part->name = replaced(arena, down, ".down_proj.", is_inner ? ".base_layer." : ".");
        part->shape = form.has_experts_last ? (sbp_shape){2, {extent[1], extent[2] * extent[0]}}
                                            : (sbp_shape){2, {extent[0] * extent[1], extent[2]}};
    }
    part->name = sbp_print(arena, SBP_PEFT_PREFIX "%s", part->name);
    return form;
}

/* A file holds a tied tensor under any one of its names. */
static void add_tied(sbp_file_forms *forms, sbp_arena *arena, const sbp_model *model,
                     const sbp_graph *graph, const sbp_tensor *t)
{
    const sbp_decoder_names *names = model->facts.names;
    const char *const others[] = {
        "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight",
        names && names->stored_head ? sbp_print(arena, "%s.weight", names->stored_head) : NULL};
    const sbp_op *op = graph->ops.at;
    while (!op->def->gathered_inputs ||
           graph->tensors.at[op->tensor[1]].role[0] != SBP_ROLE_VOCABULARY)
        op++;
    for (int i = 0; t == &graph->tensors.at[op->tensor[1]] && i < SBP_COUNT(others) && others[i];
         i++)
        if (i < 2 || model->facts.tied)
            *SBP_PUSH(arena, *forms) = sbp_form_as_it_is(arena, others[i], &t->shape);
}

sbp_file_forms sbp_forms_of(sbp_arena *arena, const sbp_model *model, const sbp_graph *graph,
                            const sbp_tensor *tensor)
{
    const sbp_decoder_names *names = model->facts.names;
    sbp_file_forms forms = {0};
    if (!model->family) {
        *SBP_PUSH(arena, forms) = sbp_form_as_it_is(arena, tensor->name, &tensor->shape);
        return forms;
    }
    const sbp_file_form held = in_memory(arena, model, tensor);
    if (sbp_model_adds(model, tensor)) {
        *SBP_PUSH(arena, forms) = as_adapter(arena, graph, held);
        return forms;
    }
    sbp_file_form saved = held;
    if (names && names->expert_targets && tensor->shape.dims == 3)
        saved = by_expert(arena, saved, names->expert_targets);
    if (names && names->stored_experts)
        saved = renamed(arena, saved, names->sublayer[1], names->stored_experts);
    if (names && names->stored_head)
        saved = renamed(arena, saved, names->head, names->stored_head);
    *SBP_PUSH(arena, forms) = saved;
    *SBP_PUSH(arena, forms) = held;
    if (sbp_model_is_causal(model) &&
        strchr(tensor->name, '.') < strrchr(tensor->name, '.')) { /* as the trunk alone saves it */
        const char *trunk =
            sbp_print(arena, "%.*s", (int)strcspn(tensor->name, ".") + 1, tensor->name);
        *SBP_PUSH(arena, forms) = renamed(arena, saved, trunk, "");
    }
    add_tied(&forms, arena, model, graph, tensor);
    return forms;
}

bool sbp_stored_is_derived(const char *name)
{
    static const char *const endings[] = {"EncDecAttention.relative_attention_bias.weight",
                                          ".attn.bias", ".attention.bias", ".masked_bias",
                                          ".inv_freq"};
    for (int e = 0; e < SBP_COUNT(endings); e++)
        if (sbp_path_ends_with(name, endings[e]))
            return true;
    return false;
}
