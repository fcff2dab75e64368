#include "planner/recompute.h"

int sbp_top_level(int (*level_of)(const sbp_pipeline *, const sbp_model_facts *, int),
                  const sbp_pipeline *pipeline, const sbp_model_facts *model, int layers)
{
    int top = 0;
    for (int layer = 0; layer < layers; layer++)
        top = (int)sbp_max(top, level_of(pipeline, model, layer));
    return top;
}

sbp_recompute_levels sbp_recompute_levels_of(const sbp_request *request,
                                             const sbp_pipeline *pipeline)
{
    const sbp_model *model = request->model;
    int layers = model->graph->layers;
    if (request->recompute != SBP_AUTO)
        return (sbp_recompute_levels){.lowest = request->recompute * layers,
                                      .highest = request->recompute * layers};
    if (!request->framework->level_of)
        return (sbp_recompute_levels){.highest = 2 * layers};
    return (sbp_recompute_levels){.highest = sbp_weaves_experts(&request->software)
                                                 ? 0
                                                 : sbp_top_level(request->framework->level_of,
                                                                 pipeline, &model->facts, layers),
                                  .is_frameworks = true,
                                  .has_selective = request->framework->has_selective};
}

void sbp_recompute_modes(sbp_recompute *modes, const sbp_request *request,
                         const sbp_pipeline *pipeline, const int *order, int level)
{
    int layers = request->model->graph->layers;
    bool is_open = request->recompute == SBP_AUTO;
    if (is_open && request->framework->level_of) {
        for (int layer = 0; layer < layers; layer++)
            modes[layer] = sbp_mode_at(
                level, request->framework->level_of(pipeline, &request->model->facts, layer));
        return;
    }
    for (int layer = 0; layer < layers; layer++)
        modes[layer] = SBP_RECOMPUTE_NONE;
    for (int i = 0; i < level; i++)
        modes[order && is_open ? order[i] : i % layers]++;
}
