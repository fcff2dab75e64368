#include <inttypes.h>

#include "planner/recompute.h"

static sbp_words *add(sbp_launch *l, const char *name, sbp_setting_kind kind)
{
    sbp_launch_setting *setting = SBP_PUSH(l->arena, l->settings);
    *setting = (sbp_launch_setting){.section = l->section, .name = name, .kind = kind};
    return &setting->values;
}

static void add_one(sbp_launch *l, const char *name, sbp_setting_kind kind, const char *value)
{
    sbp_words *values = add(l, name, kind);
    *SBP_PUSH(l->arena, *values) = sbp_print(l->arena, "%s", value);
}

void sbp_launch_add(sbp_launch *l, const char *name, const char *text)
{
    if (text)
        add_one(l, name, SBP_SETTING_TEXT, text);
    else
        add(l, name, SBP_SETTING_SWITCH);
}

void sbp_launch_add_if(sbp_launch *l, bool condition, const char *name)
{
    if (condition)
        add(l, name, SBP_SETTING_SWITCH);
}

void sbp_launch_add_count(sbp_launch *l, const char *name, int64_t count)
{
    add_one(l, name, SBP_SETTING_NUMBER, sbp_text_of("%" PRId64, count).text);
}

void sbp_launch_add_number(sbp_launch *l, const char *name, double number)
{
    add_one(l, name, SBP_SETTING_NUMBER, sbp_number_text(number).text);
}

void sbp_launch_add_truth(sbp_launch *l, const char *name, bool truth)
{
    add_one(l, name, SBP_SETTING_TRUTH, truth ? "true" : "false");
}

void sbp_launch_add_texts(sbp_launch *l, const char *name, sbp_words texts)
{
    *add(l, name, SBP_SETTING_TEXTS) = texts;
}

void sbp_launch_add_counts(sbp_launch *l, const char *name, const int64_t *counts, int length)
{
    sbp_words *values = add(l, name, SBP_SETTING_NUMBERS);
    for (int i = 0; i < length; i++)
        *SBP_PUSH(l->arena, *values) = sbp_print(l->arena, "%" PRId64, counts[i]);
}

sbp_status sbp_launch_find_level(int *out, const sbp_launch *l, const sbp_framework *framework,
                                 sbp_error *err)
{
    int top = sbp_top_level(framework->level_of, &l->pipeline, &l->model, l->layers);
    for (*out = framework->has_selective ? SBP_SELECTIVE_LEVEL : 0; *out <= top; ++*out) {
        int layer = 0;
        while (layer < l->layers &&
               sbp_mode_at(*out, framework->level_of(&l->pipeline, &l->model, layer)) ==
                   l->recompute[layer])
            layer++;
        if (layer == l->layers)
            return SBP_OK;
    }
    return SBP_BAD_INPUT(err, "%s cannot recompute these layers and no others; plan again",
                         framework->title);
}
