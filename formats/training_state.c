#include "formats/training_state.h"

#include <inttypes.h>
#include <string.h>

#include "formats/quantity.h"
#include "formats/value.h"

static const char format[] = "sbp-checkpoint";
enum { VERSION = 1 };

const char *sbp_training_state_text(sbp_arena *arena, const sbp_training_state *s)
{
    const char *data = sbp_print(arena,
                                 "{\"digest\": %" PRId64 ", \"epoch\": %" PRId64
                                 ", \"group\": %" PRId64 ", \"window\": %" PRId64 "}",
                                 s->digest, s->at.epoch, s->at.group, s->at.window);
    const char *scale = !s->scale.is_dynamic ? ""
                                             : sbp_print(arena,
                                                         ", \"loss_scale\": {\"exponent\": %" PRId64
                                                         ", \"calm_steps\": %" PRId64 "}",
                                                         s->scale.exponent, s->scale.calm_steps);
    return sbp_print(
        arena, "{\"format\": \"%s\", \"version\": %d, \"step\": %" PRId64 ", \"data\": %s%s}\n",
        format, VERSION, s->step, data, scale);
}

static bool read_count(int64_t *out, const sbp_value *map, const char *key)
{
    return sbp_integer_parse(out, sbp_value_get(map, key)->text) && *out >= 0;
}

sbp_status sbp_training_state_read(sbp_training_state *out, sbp_arena *arena, const char *path,
                                   sbp_error *err)
{
    const sbp_value *root = NULL;
    sbp_bytes text;
    int64_t version = 0;
    SBP_TRY(sbp_file_read(&text, arena, path, SBP_MOST_CONFIG_BYTES, err));
    SBP_TRY(sbp_json_parse(&root, arena, text, path, err));
    const sbp_value *data = sbp_value_get(root, "data");
    const sbp_value *scale = sbp_value_get(root, "loss_scale");
    *out = (sbp_training_state){.scale.is_dynamic = scale->kind != SBP_VALUE_NULL};
    if (read_count(&version, root, "version") && version > VERSION)
        return SBP_BAD_INPUT(err,
                             "%s has version %" PRId64 ", and this sbp reads up to %d; upgrade sbp",
                             path, version, VERSION);
    if (strcmp(sbp_value_get(root, "format")->text, format) != 0 || version < 1 ||
        !read_count(&out->step, root, "step") || !read_count(&out->digest, data, "digest") ||
        !read_count(&out->at.epoch, data, "epoch") || !read_count(&out->at.group, data, "group") ||
        !read_count(&out->at.window, data, "window") ||
        (out->scale.is_dynamic && (!read_count(&out->scale.exponent, scale, "exponent") ||
                                   out->scale.exponent > SBP_MOST_SCALE_EXPONENT ||
                                   !read_count(&out->scale.calm_steps, scale, "calm_steps"))))
        return SBP_BAD_INPUT(err, "%s is damaged; resume from an earlier step's folder", path);
    return SBP_OK;
}
