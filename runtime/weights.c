#include "runtime/weights.h"

#include <math.h>
#include <string.h>

#include "formats/resolve.h"

#include "libsbp/number.h"
#include "libsbp/random.h"

/* A file holds a tied tensor under any one of its names. */
static const char *const embedding_names[] = {"shared.weight", "encoder.embed_tokens.weight",
                                              "decoder.embed_tokens.weight", "lm_head.weight"};

/* Leaves `file->path` NULL if there are no weights. */
static sbp_status open_weights(sbp_safetensors *file, const sbp_config *config, sbp_arena *arena,
                               sbp_error *err)
{
    static const char *const unreadable[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                             "tf_model.h5", "flax_model.msgpack"};
    const sbp_setting *from = sbp_config_get(config, "model.from");
    if (!from)
        return SBP_OK;
    SBP_TRY(sbp_safetensors_open_model(file, arena, from->text, err));
    for (int i = 0; i < SBP_COUNT(unreadable) && !file->path; i++)
        if (sbp_path_exists(sbp_path_beside(arena, from->text, unreadable[i])))
            return SBP_BAD_INPUT(
                err,
                "%s: cannot read %s; save the weights as safetensors, with save_pretrained(folder)",
                from->where, sbp_path_beside(arena, from->text, unreadable[i]));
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
        first = found ? found : first;
        is_one |= found == stored;
    }
    if (!is_one || !first || sbp_stored_check(first, NULL) != SBP_OK ||
        sbp_stored_check(stored, NULL) != SBP_OK || !sbp_shape_equal(&first->shape, &stored->shape))
        return false;
    int64_t count = sbp_shape_elements(&first->shape);
    for (int64_t i = 0; i < count; i += count / 1024 + 1) /* a sample tells trained tensors apart */
        if (sbp_stored_value(first, i) != sbp_stored_value(stored, i))
            return false;
    return true;
}

static void warn_of_unread(sbp_plan *plan, const sbp_safetensors *file)
{
    const char *example = NULL;
    int count = 0;
    for (int t = 0; t < file->tensors.count; t++) {
        const sbp_stored *stored = &file->tensors.at[t];
        if (sbp_graph_find(plan->request.graph, stored->name) < 0 &&
            !repeats_embeddings(file, stored) && count++ == 0)
            example = stored->name;
    }
    if (example)
        sbp_plan_warn(plan,
                      sbp_print(plan->arena,
                                "%s holds %d tensor%s that the model does not use, such as %s",
                                file->path, count, count == 1 ? "" : "s", example));
}

/* Normal values by Box and Muller's method, keyed by each element's place in the whole tensor. */
static void draw(float *out, const sbp_tensor *tensor, const sbp_shard *shard, uint64_t seed)
{
    const sbp_shard whole = {.shape = tensor->shape};
    uint64_t key = sbp_random_key(seed, 0, tensor->name);
    for (int64_t row = 0, rows = sbp_shard_rows(shard); row < rows; row++) {
        uint64_t index = (uint64_t)sbp_shard_row_offset(shard, &whole, row);
        for (int64_t j = sbp_shard_row_length(shard); j > 0; j--, index++) {
            double radius = sqrt(-2 * log(1 - sbp_random_uniform(key, 2 * index)));
            *out++ = (float)(tensor->initial_mean +
                             tensor->initial_std * radius *
                                 cos(2 * M_PI * sbp_random_uniform(key, 2 * index + 1)));
        }
    }
}

void sbp_weights_fill(const sbp_executor *e, int t, sbp_station station, int buffer, int nth,
                      const sbp_stored *stored, sbp_arena *arena)
{
    const sbp_request *request = &e->plan->request;
    const sbp_tensor *tensor = &request->graph->tensors.at[t];
    sbp_shard shard = sbp_shard_of(&tensor->shape, &request->mesh,
                                   &e->plan->found.layouts.tensor[t][station], e->index);
    int64_t count = sbp_shape_elements(&shard.shape);
    int64_t slices = shard.shape.dims ? shard.shape.extent[0] : 1;
    if (count == 0)
        return;
    /* It passes through the host a few slices at a time. */
    int64_t each = count / slices;
    int64_t stride = sbp_min(slices, 1 + (1 << 20) / each);
    sbp_arena *scratch = sbp_arena_child(arena);
    float *values = SBP_NEW(scratch, float, stride *each);
    sbp_dtype dtype = station == SBP_AT_SOURCE ? tensor->dtype : SBP_FP32;
    int64_t width = sbp_dtype_bytes(dtype);
    void *narrow =
        dtype == SBP_FP32 ? values : sbp_alloc(scratch, (size_t)(stride * each), (size_t)width);
    char *out = (char *)sbp_executor_buffer(e, buffer) + nth * count * width;
    for (int64_t done = 0; done < slices; done += stride, shard.start[0] += stride) {
        shard.shape.extent[0] = sbp_min(stride, slices - done);
        sbp_comm_beat(e->comm);
        if (stored)
            sbp_stored_read(values, stored, &shard);
        else
            draw(values, tensor, &shard, e->seed);
        int64_t n = shard.shape.extent[0] * each;
        for (int64_t i = 0; narrow != values && i < n; i++)
            sbp_element_set(narrow, i, dtype, values[i]);
        e->comm->device->upload(e->comm->device, out + done * each * width, narrow,
                                (size_t)(n * width));
    }
    sbp_arena_free(scratch);
}

sbp_status sbp_weights_read(sbp_executor *executor, const sbp_safetensors *file, sbp_arena *scratch,
                            sbp_error *err)
{
    const sbp_graph *graph = executor->plan->request.graph;
    for (int t = 0; t < graph->tensors.count; t++) {
        const sbp_parameter_buffers *own = executor->parameter[t];
        const sbp_stored *stored = NULL;
        if (!own)
            continue;
        if (file->path)
            SBP_TRY(find_stored(&stored, file, graph, &graph->tensors.at[t], err));
        sbp_weights_fill(executor, t, SBP_AT_SOURCE, own->stored, 0, stored, scratch);
        if (own->master >= 0 && own->master != own->stored)
            sbp_weights_fill(executor, t, SBP_AT_STATE, own->master, 0, stored, scratch);
    }
    return SBP_OK;
}

sbp_status sbp_weights_load(sbp_executor *executor, sbp_plan *plan, const sbp_config *config,
                            sbp_arena *scratch, sbp_error *err)
{
    const sbp_setting *from = sbp_config_get(config, "model.from");
    sbp_safetensors file = {0};
    SBP_TRY(open_weights(&file, config, scratch, err));
    if (from && !file.path)
        sbp_plan_warn(
            plan,
            sbp_print(scratch,
                      "there is no model.safetensors beside %s, so the weights start at random",
                      from->text));
    SBP_TRY(sbp_weights_read(executor, &file, scratch, err));
    warn_of_unread(plan, &file);
    return SBP_OK;
}
