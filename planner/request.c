#include "planner/request.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *const sbp_context_names[] = {"ring", "all_to_all", "all_gather", NULL};

sbp_parallel sbp_parallel_of(const sbp_request *request)
{
    return (sbp_parallel){
        .stages = request->stages, .mesh = request->mesh, .accumulation = request->accumulation};
}

bool sbp_parallel_equal(const sbp_parallel *a, const sbp_parallel *b)
{
    return a->stages == b->stages && a->accumulation == b->accumulation &&
           a->mesh.axes == b->mesh.axes &&
           memcmp(a->mesh.size, b->mesh.size, (size_t)a->mesh.axes * sizeof *a->mesh.size) == 0;
}

void **sbp_parallel_slot(sbp_map *map, const sbp_parallel *parallel)
{
    int64_t key[2 + SBP_MAX_AXES] = {parallel->stages, parallel->accumulation};
    for (int a = 0; a < parallel->mesh.axes; a++)
        key[2 + a] = parallel->mesh.size[a];
    return sbp_map_slot(map, key, (size_t)(2 + parallel->mesh.axes) * sizeof *key);
}

sbp_text sbp_parallel_text(const sbp_parallel *parallel, const sbp_pipeline *pipeline)
{
    sbp_text text = {0};
    if (parallel->stages > 1)
        sbp_text_add(&text, "%d stages of ", parallel->stages);
    sbp_text_add(&text, "mesh %s", sbp_mesh_text(&parallel->mesh).text);
    if (pipeline->interleave > 1)
        sbp_text_add(&text, ", interleave %d", pipeline->interleave);
    if (pipeline->splits_backward)
        sbp_text_add(&text, ", zero bubble");
    sbp_text_add(&text, ", %" PRId64 " micro-batch%s", parallel->accumulation,
                 parallel->accumulation == 1 ? "" : "es");
    return text;
}

sbp_status sbp_request_in(sbp_request *out, sbp_arena *arena, const sbp_request *request,
                          const sbp_parallel *parallel, sbp_error *err)
{
    *out = *request;
    out->stages = parallel->stages;
    out->mesh = parallel->mesh;
    out->accumulation = parallel->accumulation;
    if (parallel->accumulation == request->accumulation)
        return SBP_OK;
    int64_t samples = request->model->facts.global_batch / parallel->accumulation;
    return sbp_model_build(&out->graph, arena, request->model, samples, err);
}

void sbp_request_tell(const sbp_request *request, const char *format, ...)
{
    if (!request->progress)
        return;
    sbp_text line;
    va_list args;
    va_start(args, format);
    vsnprintf(line.text, sizeof line.text, format, args);
    va_end(args);
    request->progress(request->progress_context, line.text);
}
