#include "runtime/setup.h"

#include <math.h>
#include <string.h>

#include "libsbp/base/random.h"
#include "libsbp/number.h"

/* A file holds a tied tensor under any one of its names. */
static const char *const embedding_names[] = {"shared.weight", "encoder.embed_tokens.weight",
                                              "decoder.embed_tokens.weight", "lm_head.weight"};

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

static sbp_status find_stored(const sbp_stored **out, const sbp_safetensors *file,
                              const sbp_graph *graph, const sbp_tensor *tensor, sbp_error *err)
{
    *out = sbp_safetensors_find(file, tensor->name);
    for (int i = 1;
         !*out && strcmp(tensor->name, embedding_names[0]) == 0 && i < SBP_COUNT(embedding_names);
         i++)
        if (sbp_graph_find(graph, embedding_names[i]) < 0)
            *out = sbp_safetensors_find(file, embedding_names[i]);
    if (!*out)
        return SBP_BAD_INPUT(err, "%s has no %s; make the model's keys match the weights",
                             file->path, tensor->name);
    SBP_TRY(sbp_stored_check(*out, err));
    if (!sbp_shape_equal(&(*out)->shape, &tensor->shape) || (*out)->is_integer)
        return SBP_BAD_INPUT(
            err, "%s: %s is %s%s, and the model needs %s; make the model's keys match the weights",
            file->path, tensor->name, (*out)->is_integer ? "integers " : "",
            sbp_shape_text(&(*out)->shape).text, sbp_shape_text(&tensor->shape).text);
    return SBP_OK;
}

/* A copy of the embeddings under another of their names is not lost by going unread. */
static bool repeats_embeddings(const sbp_safetensors *file, const sbp_stored *stored)
{
    const sbp_stored *first = NULL;
    bool is_one = false;
    for (int i = SBP_COUNT(embedding_names) - 1; i >= 0; i--) {
        const sbp_stored *found = sbp_safetensors_find(file, embedding_names[i]);
        if (found)
            first = found;
        is_one |= found == stored;
    }
    return is_one && first && sbp_stored_look_alike(first, stored);
}

/* The first T5 checkpoints have a bias in cross-attention, which transformers drops too. */
static bool is_left_out(const sbp_plan *plan, const sbp_safetensors *file, const sbp_stored *stored)
{
    return sbp_graph_find(plan->request.graph, stored->name) < 0 &&
           !repeats_embeddings(file, stored) &&
           !strstr(stored->name, "EncDecAttention.relative_attention_bias");
}

/* A part of the network goes unread only if the user's own keys cut it away. Another task's head
 * is no part of it. */
static sbp_status check_unread(sbp_plan *plan, const sbp_config *config,
                               const sbp_safetensors *file, sbp_error *err)
{
    bool is_cut = sbp_if_own(config->given.num_layers) ||
                  sbp_if_own(config->given.num_decoder_layers) ||
                  sbp_if_own(config->given.tie_word_embeddings);
    const char *example = NULL;
    int count = 0;
    for (const sbp_stored *stored = file->tensors.at; stored < SBP_END(file->tensors); stored++) {
        if (!is_left_out(plan, file, stored))
            continue;
        if (!is_cut && (strncmp(stored->name, "encoder.", 8) == 0 ||
                        strncmp(stored->name, "decoder.", 8) == 0))
            return SBP_BAD_INPUT(err,
                                 "%s holds %s, which the model does not have; make the model's "
                                 "keys match the weights",
                                 file->path, stored->name);
        if (count++ == 0)
            example = stored->name;
    }
    if (example)
        sbp_warn(&plan->warnings, "%s holds %d tensor%s that the model does not use, such as %s",
                 file->path, count, count == 1 ? "" : "s", example);
    return SBP_OK;
}

/* Some slices of a tensor on their way to the device. Threads share them out in parts. */
typedef struct {
    const sbp_tensor *tensor;
    const sbp_shard *shard;
    uint64_t key;
    float *values;
    void *narrow;
    sbp_dtype dtype;
} slices;

enum { PART_ELEMENTS = 1 << 12 };

static int64_t part_stop(const slices *s, int64_t part)
{
    return sbp_min((part + 1) * PART_ELEMENTS, sbp_shape_elements(&s->shard->shape));
}

/* Normal values by Box and Muller's method, keyed by each element's place in the whole tensor. */
static void draw_part(const void *context, int64_t part)
{
    const slices *s = context;
    const sbp_shard whole = {.shape = s->tensor->shape};
    int64_t length = sbp_shard_row_length(s->shard);
    uint64_t index = 0;
    for (int64_t first = part * PART_ELEMENTS, i = first, stop = part_stop(s, part); i < stop;
         i++, index++) {
        if (i == first || i % length == 0)
            index = (uint64_t)(sbp_shard_row_offset(s->shard, &whole, i / length) + i % length);
        double radius = sqrt(-2 * log(1 - sbp_random_uniform(s->key, 2 * index)));
        s->values[i] = (float)(s->tensor->initial_mean +
                               s->tensor->initial_std * radius *
                                   cos(2 * M_PI * sbp_random_uniform(s->key, 2 * index + 1)));
    }
}

static void narrow_part(const void *context, int64_t part)
{
    const slices *s = context;
    for (int64_t i = part * PART_ELEMENTS, stop = part_stop(s, part); i < stop; i++)
        sbp_element_set(s->narrow, i, s->dtype, s->values[i]);
}

static void each_part(const slices *s, void (*run)(const void *, int64_t))
{
    int64_t count = sbp_shape_elements(&s->shard->shape);
    sbp_cpu_spread((count + PART_ELEMENTS - 1) / PART_ELEMENTS, count, run, s);
}

/* Without a reading, it draws `tensor`'s first values. */
static void fill(const sbp_executor *e, const sbp_lasting *lasting, const sbp_tensor *tensor,
                 sbp_reading *reading, sbp_arena *arena)
{
    sbp_shard shard =
        sbp_shard_of(&lasting->shape, &e->plan->request.mesh, &lasting->layout, e->index);
    int64_t count = sbp_shape_elements(&shard.shape);
    int64_t outer = shard.shape.dims ? shard.shape.extent[0] : 1;
    if (count == 0)
        return;
    /* It passes through the host a few slices at a time. */
    int64_t each = count / outer;
    int64_t stride = sbp_min(outer, 1 + (1 << 20) / each);
    sbp_arena *scratch = sbp_arena_child(arena);
    float *values = SBP_NEW(scratch, float, stride *each);
    sbp_dtype dtype = lasting->dtype;
    int64_t width = sbp_dtype_bytes(dtype);
    void *narrow =
        dtype == SBP_FP32 ? values : sbp_alloc(scratch, (size_t)(stride * each), (size_t)width);
    const slices passing = {.tensor = tensor,
                            .shard = &shard,
                            .key = sbp_random_key(e->seed, 0, lasting->name),
                            .values = values,
                            .narrow = narrow,
                            .dtype = dtype};
    char *out = lasting->data;
    for (int64_t done = 0; done < outer; done += stride, shard.start[0] += stride) {
        shard.shape.extent[0] = sbp_min(stride, outer - done);
        sbp_comm_beat(e->comm);
        if (reading) {
            sbp_stored_read(values, reading->stored, &shard);
            sbp_reading_add(reading, values, &shard);
        } else {
            each_part(&passing, draw_part);
        }
        int64_t n = shard.shape.extent[0] * each;
        if (narrow != values)
            each_part(&passing, narrow_part);
        e->comm->device->upload(e->comm->device, out + done * each * width, narrow,
                                (size_t)(n * width));
    }
    sbp_arena_free(scratch);
}

void sbp_weights_fill(const sbp_executor *executor, const sbp_lasting *lasting,
                      sbp_reading *reading, sbp_arena *scratch)
{
    fill(executor, lasting, NULL, reading, scratch);
}

sbp_status sbp_weights_read(sbp_readings *readings, sbp_executor *executor,
                            const sbp_safetensors *file, sbp_arena *scratch, sbp_error *err)
{
    const sbp_graph *graph = executor->plan->request.graph;
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_parameter_buffers *own = executor->parameter[t];
        sbp_reading *reading = NULL;
        if (file->path && graph->tensors.at[t].kind == SBP_TENSOR_PARAMETER) {
            reading = SBP_PUSH(scratch, *readings);
            SBP_TRY(find_stored(&reading->stored, file, graph, &graph->tensors.at[t], err));
        }
        for (int is_master = 0;
             own && is_master <= (own->master >= 0 && own->master != own->stored); is_master++) {
            const sbp_lasting weights = sbp_lasting_weights(executor, t, is_master);
            fill(executor, &weights, &graph->tensors.at[t], reading, scratch);
        }
    }
    return SBP_OK;
}

/* Weights that are a checkpoint's have its checksums, unless another program saved them again. */
static sbp_status expect_checksums(sbp_readings *readings, const sbp_safetensors *file,
                                   sbp_arena *scratch, sbp_error *err)
{
    const char *checkpoint = sbp_folder_checkpoint_of(scratch, file->path);
    sbp_training_state state;
    sbp_error cause;
    if (!checkpoint)
        return SBP_OK;
    if (sbp_training_state_read(&state, scratch,
                                sbp_folder_file(scratch, checkpoint, SBP_FILE_STATE),
                                &cause) != SBP_OK)
        return SBP_FAIL(err, cause.status,
                        "%s; to take the weights beside it unchecked, move it away", cause.message);
    if (sbp_crc_of(file->header) == state.crc[SBP_FILE_WEIGHTS])
        sbp_readings_expect(readings, scratch, &state);
    return SBP_OK;
}

sbp_status sbp_weights_load(sbp_readings *readings, sbp_executor *executor, sbp_plan *plan,
                            const sbp_config *config, const sbp_safetensors *file,
                            sbp_arena *scratch, sbp_error *err)
{
    const sbp_assignment *from = config->given.model_from;
    if (from && !file->path && !config->settings.weights)
        sbp_warn(&plan->warnings, "there are no weights beside %s, so they start at random",
                 from->text);
    SBP_TRY(sbp_weights_read(readings, executor, file, scratch, err));
    if (file->path)
        SBP_TRY(expect_checksums(readings, file, scratch, err));
    return check_unread(plan, config, file, err);
}
