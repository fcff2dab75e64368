/* Which layers' attention has a sliding window. */
#include <inttypes.h>
#include <strings.h>

#include "driver/model/model.h"

enum { NO_WINDOW = -1 };

static bool has_switch(const sbp_config *config)
{
    return config->model & SBP_KEYS_WINDOW_SWITCH;
}

static int64_t read_window(const sbp_config *config)
{
    if (!config->family->window || (has_switch(config) && !config->settings.use_sliding_window) ||
        sbp_is_null(config->last.sliding_window))
        return NO_WINDOW;
    return SBP_GIVEN_OR(config, sliding_window, config->family->window);
}

/* Past the list's end, its last type goes on. */
static bool slides(const sbp_assignment *types, int64_t layer)
{
    const sbp_member *type =
        &types->value->members.at[sbp_min(layer, types->value->members.count - 1)];
    return strcasecmp(type->value->text, "sliding_attention") == 0;
}

static bool any_slides(const sbp_assignment *types)
{
    for (int layer = 0; layer < types->value->members.count; layer++)
        if (slides(types, layer))
            return true;
    return false;
}

/* transformers saves the list that it derived from the other keys, and the user may have changed
 * those since. */
static bool is_outdated(const sbp_assignment *types, const sbp_config *config)
{
    if (!types->is_foreign)
        return false;
    if (sbp_is_null(sbp_if_own(config->last.sliding_window)))
        return true;
    if (sbp_if_own(config->given.sliding_window) && !any_slides(types))
        return true;
    return has_switch(config) && (sbp_if_own(config->given.use_sliding_window) ||
                                  sbp_if_own(config->given.max_window_layers));
}

static sbp_status check_types(const sbp_assignment *types, int64_t layers, const sbp_config *config,
                              sbp_error *err)
{
    const sbp_assignment *resized = sbp_if_own(config->given.num_hidden_layers);
    if (types->value->members.count != layers && !(resized && resized->file != types->file))
        return SBP_BAD_INPUT(err,
                             "%s: layer_types lists %d, and the model has %" PRId64
                             " layers; list one type for each, or set model.layer_types to null",
                             types->where, types->value->members.count, layers);
    if (any_slides(types) && read_window(config) == NO_WINDOW)
        return SBP_BAD_INPUT(err,
                             "%s: layer_types has sliding_attention, and there is no window; set "
                             "model.sliding_window%s",
                             types->where,
                             has_switch(config) ? " and model.use_sliding_window" : "");
    return SBP_OK;
}

sbp_status sbp_resolve_windows(sbp_model_facts *model, sbp_arena *arena, const sbp_config *config,
                               sbp_error *err)
{
    const sbp_assignment *types = config->given.layer_types;
    if (types && is_outdated(types, config))
        types = NULL;
    if (types)
        SBP_TRY(check_types(types, model->layers, config, err));
    int64_t window = read_window(config);
    if (window == NO_WINDOW)
        return SBP_OK;
    int64_t first = SBP_GIVEN_OR(config, max_window_layers, config->family->full_layers);
    int64_t *windows = SBP_NEW(arena, int64_t, model->layers);
    for (int64_t layer = 0; layer < model->layers; layer++)
        if (types ? slides(types, layer) : layer >= first) {
            /* Without a causal mask, transformers' window reaches one key further. */
            windows[layer] = model->is_bidirectional ? window + 1 : window;
            model->windows = windows;
        }
    if (model->windows && window == 0)
        return SBP_BAD_INPUT(
            err, "%s: a window of 0 hides every key; for none, set model.sliding_window to null",
            SBP_WHERE(config, sliding_window));
    return SBP_OK;
}
