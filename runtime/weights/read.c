/* Finds a model's weights in their files. */
#include <stdlib.h>

#include "runtime/weights/weights.h"

sbp_status sbp_weights_open(sbp_safetensors *out, sbp_arena *arena, const sbp_config *config,
                            bool is_random, sbp_error *err)
{
    const sbp_assignment *from = config->given.model_from;
    const sbp_assignment *batch = config->given.batch_file;
    *out = (sbp_safetensors){0};
    if (!from || is_random)
        return SBP_OK;
    const sbp_assignment *named = config->given.transformers_weights;
    if (named && strcmp(named->text, "model.safetensors") != 0 &&
        strcmp(named->text, "model.safetensors.index.json") != 0)
        return SBP_BAD_INPUT(
            err,
            "%s: transformers_weights is %s, and weights are read from model.safetensors or its "
            "index; rename the file, and remove that key",
            named->where, named->text);
    SBP_TRY(sbp_safetensors_open_model(out, arena, from->text, err));
    const char *other = out->path
                            ? NULL
                            : sbp_folder_any_weights(arena, sbp_path_beside(arena, from->text, ""),
                                                     batch ? batch->text : NULL);
    if (other)
        return SBP_BAD_INPUT(
            err,
            "%s: cannot read %s: weights are a model.safetensors, or its shards with their "
            "model.safetensors.index.json. %s; or to start anew, set train.weights=random",
            from->where, other,
            strstr(other, "-of-") && strstr(other, ".safetensors") ? "Fetch that index"
            : sbp_path_ends_with(other, ".safetensors")
                ? "Rename it, if it holds them all"
                : "Save them so, with save_pretrained(folder)");
    const sbp_assignment *quantized = config->given.quantization_config;
    if (out->path && quantized)
        return SBP_BAD_INPUT(err,
                             "%s: it has a quantization_config, and quantised weights cannot be "
                             "trained; use the unquantised model",
                             quantized->where);
    return SBP_OK;
}

typedef struct {
    sbp_readings *readings;
    const sbp_executor *executor;
    const sbp_safetensors *file, *base;
    bool of_adapters;
    sbp_arena *scratch;
    sbp_map is_read; /* by the stored names */
} weight_reader;

static const char *advice_of(const weight_reader *r)
{
    if (!r->executor->plan->request.model->family)
        return "resume with the graph that it was saved from";
    return r->of_adapters ? "make train.lora.targets match the adapters"
                          : "make the model's keys match the weights";
}

static bool read_run(void *readings, float *values, sbp_file_run run)
{
    sbp_reading_take(values, (sbp_reading *)readings + run.part, run.first, run.count);
    return true;
}

void sbp_weights_fill(const sbp_executor *executor, const sbp_lasting *lasting,
                      sbp_reading *reading, sbp_arena *scratch)
{
    const sbp_file_form form = sbp_form_as_it_is(scratch, lasting->name, &lasting->shape);
    sbp_shard_fill(executor, lasting, &form, read_run, reading, scratch);
}

static sbp_status add_reading(weight_reader *r, const sbp_file_part *part, sbp_error *err)
{
    const sbp_stored *stored = sbp_safetensors_find(r->file, part->name);
    if (!stored)
        return SBP_BAD_INPUT(err, "%s has no %s; %s", r->file->path, part->name, advice_of(r));
    SBP_TRY(sbp_stored_check(stored, err));
    if (!sbp_shape_equal(&stored->shape, &part->shape) || stored->is_integer)
        return SBP_BAD_INPUT(err, "%s: %s is %s%s, and the model needs %s; %s", r->file->path,
                             part->name, stored->is_integer ? "integers " : "",
                             sbp_shape_text(&stored->shape).text, sbp_shape_text(&part->shape).text,
                             advice_of(r));
    *SBP_PUSH(r->scratch, *r->readings) = (sbp_reading){.stored = stored};
    *sbp_name_slot(&r->is_read, stored->name) = r;
    return SBP_OK;
}

/* It takes the first form that the file has. A copy under another name is not lost by going unread.
 */
static sbp_status read_weight(weight_reader *r, int t, sbp_arena *scratch, sbp_error *err)
{
    const sbp_executor *e = r->executor;
    const sbp_file_forms forms =
        sbp_forms_of(scratch, e->plan->request.model, e->graph, &e->graph->tensors.at[t]);
    const sbp_file_form *form = NULL;
    const sbp_stored *taken = NULL;
    for (const sbp_file_form *f = forms.at; f < SBP_END(forms); f++) {
        const sbp_stored *stored = sbp_safetensors_find(r->file, f->parts.at[0].name);
        if (stored && !form) {
            form = f;
            taken = stored;
        } else if (stored && sbp_stored_look_alike(taken, stored)) {
            *sbp_name_slot(&r->is_read, stored->name) = r;
        }
    }
    form = form ? form : forms.at;
    for (int p = 0; p < form->parts.count; p++)
        SBP_TRY(add_reading(r, &form->parts.at[p], err));
    sbp_lasting copies[2];
    for (int c = 0, count = sbp_lasting_copies(copies, e, t); c < count; c++)
        sbp_shard_fill(e, &copies[c], form, read_run, SBP_END(*r->readings) - form->parts.count,
                       scratch);
    return SBP_OK;
}

/* Another task's head is no part of it, nor are DeepSeek's layers that predict further tokens. */
static bool is_of_network(const sbp_model *model, const sbp_config *config, const char *name)
{
    const char *number = sbp_layer_number_in(name);
    if (!model->family)
        return true;
    if (!sbp_model_is_causal(model))
        return strncmp(name, "encoder.", 8) == 0 || strncmp(name, "decoder.", 8) == 0;
    if (number)
        return !config->given.num_nextn_predict_layers ||
               strtol(number + 1, NULL, 10) < model->facts.layers;
    return strcmp(name, "lm_head.weight") == 0 || strcmp(name, "embed_out.weight") == 0;
}

/* PEFT saves the weights of a head that it adapts. */
static bool repeats_base(const weight_reader *r, const sbp_stored *stored)
{
    for (int i = 0; i < r->base->tensors.count && r->of_adapters; i++)
        if (sbp_path_ends_with(stored->name, ".base_layer.weight") &&
            sbp_stored_look_alike(stored, &r->base->tensors.at[i]))
            return true;
    return false;
}

/* A part of the network goes unread only if the user's own keys cut it away. */
static sbp_status check_unread(const weight_reader *r, sbp_warnings *warnings,
                               const sbp_config *config, sbp_error *err)
{
    const sbp_by_key *given = &config->given;
    const sbp_safetensors *file = r->file;
    bool is_cut = sbp_if_own(given->num_layers) || sbp_if_own(given->num_decoder_layers) ||
                  sbp_if_own(given->num_hidden_layers) || sbp_if_own(given->n_layer) ||
                  sbp_if_own(given->tie_word_embeddings);
    const char *example = NULL;
    int count = 0;
    for (const sbp_stored *stored = file->tensors.at; stored < SBP_END(file->tensors); stored++) {
        if (sbp_name_find(&r->is_read, stored->name) || sbp_stored_is_derived(stored->name) ||
            repeats_base(r, stored))
            continue;
        if (r->of_adapters ||
            (!is_cut && is_of_network(r->executor->plan->request.model, config, stored->name)))
            return SBP_BAD_INPUT(err, "%s holds %s, which the model does not have; %s", file->path,
                                 stored->name, advice_of(r));
        if (count++ == 0)
            example = stored->name;
    }
    if (example)
        sbp_warn(warnings, "%s holds %d tensor%s that the model does not use, such as %s",
                 file->path, count, count == 1 ? "" : "s", example);
    return SBP_OK;
}

static sbp_status read_file(weight_reader *r, sbp_error *err)
{
    const sbp_executor *e = r->executor;
    for (int t = 0; t < e->graph->tensors.count; t++) {
        const sbp_tensor *tensor = &e->graph->tensors.at[t];
        if (!sbp_is_weight(tensor) ||
            sbp_model_adds(e->plan->request.model, tensor) != r->of_adapters)
            continue;
        sbp_arena *scratch = sbp_arena_child(r->scratch);
        sbp_lasting copies[2];
        if (r->file->path)
            SBP_TRY(read_weight(r, t, scratch, err));
        for (int c = 0, count = r->file->path ? 0 : sbp_lasting_copies(copies, e, t); c < count;
             c++)
            sbp_shard_draw(e, &copies[c], tensor, scratch);
        sbp_arena_free(scratch);
    }
    return SBP_OK;
}

sbp_status sbp_weights_read(sbp_readings *readings, int *of_model, const sbp_executor *executor,
                            sbp_warnings *warnings, const sbp_config *config,
                            const sbp_weight_files *files, sbp_arena *scratch, sbp_error *err)
{
    for (int of_adapters = 0; of_adapters < 2; of_adapters++) {
        weight_reader r = {.readings = readings,
                           .executor = executor,
                           .file = of_adapters ? &files->adapters : &files->model,
                           .base = &files->model,
                           .of_adapters = of_adapters,
                           .scratch = scratch,
                           .is_read.arena = scratch};
        *of_model = readings->count;
        SBP_TRY(read_file(&r, err));
        SBP_TRY(check_unread(&r, warnings, config, err));
    }
    return SBP_OK;
}

sbp_status sbp_weights_expect(sbp_readings *readings, const sbp_safetensors *file,
                              sbp_checkpoint_file kind, sbp_arena *scratch, sbp_error *err)
{
    const char *checkpoint = file->path ? sbp_folder_checkpoint_of(scratch, file->path) : NULL;
    sbp_training_state state;
    sbp_error cause;
    if (!checkpoint)
        return SBP_OK;
    if (sbp_training_state_read(&state, scratch,
                                sbp_folder_file(scratch, checkpoint, SBP_FILE_STATE),
                                &cause) != SBP_OK)
        return SBP_FAIL(err, cause.status,
                        "%s; to take the weights beside it unchecked, move it away", cause.message);
    if (sbp_crc_of(file->header) == state.crc[kind])
        sbp_readings_expect(readings, file, scratch, &state);
    return SBP_OK;
}
