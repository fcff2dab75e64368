#include "models/families/rope.h"

#include <string.h>

/* As transformers rounds it, so it may be odd. */
static double turned_depth(const sbp_model_facts *model)
{
    return floor((double)(model->head_depth - model->latent.plain_depth) * model->rotary_share);
}

int64_t sbp_rope_pairs(const sbp_model_facts *model)
{
    return (int64_t)ceil(turned_depth(model) / 2);
}

static double clamp(double x)
{
    return fmin(fmax(x, 0), 1);
}

/* YaRN slows the pairs from that which turns beta_fast times in the original length, and fully from
 * that which turns beta_slow times. */
static double yarn_ramp(const sbp_rope *rope, double depth, double pair)
{
    double per_log = depth / (2 * log(rope->base));
    double low = per_log * log(rope->original_positions / (2 * M_PI * rope->beta_fast));
    double high = per_log * log(rope->original_positions / (2 * M_PI * rope->beta_slow));
    low = fmax(0, rope->truncate ? floor(low) : low);
    high = fmin(depth - 1, rope->truncate ? ceil(high) : high);
    return clamp((pair - low) / (high == low ? 0.001 : high - low));
}

/* Llama 3 goes by those turns directly. */
static double llama3_ramp(const sbp_rope *rope, double frequency)
{
    double turns = rope->original_positions * frequency / (2 * M_PI);
    if (turns <= rope->low_freq_factor)
        return 1;
    if (turns >= rope->high_freq_factor)
        return 0;
    return (rope->high_freq_factor - turns) / (rope->high_freq_factor - rope->low_freq_factor);
}

static double frequency_of(const sbp_rope *rope, const sbp_model_facts *model, int64_t pair)
{
    double depth = turned_depth(model);
    double base = rope->base;
    double beyond = (double)model->sequence_length / (double)model->positions - 1;
    if (strcmp(rope->type, "dynamic") == 0 && beyond > 0 && depth > 2)
        base *= pow(1 + rope->factor * beyond, depth / (depth - 2));
    double frequency = pow(base, -2 * (double)pair / depth);
    if (pair < rope->divisors.count)
        return frequency / rope->divisors.at[pair];
    double slowed = strcmp(rope->type, "yarn") == 0     ? yarn_ramp(rope, depth, (double)pair)
                    : strcmp(rope->type, "llama3") == 0 ? llama3_ramp(rope, frequency)
                                                        : strcmp(rope->type, "linear") == 0;
    return frequency * (1 - slowed + slowed / rope->factor);
}

const double *sbp_rope_frequencies(sbp_graph *graph, const sbp_rope *rope,
                                   const sbp_model_facts *model)
{
    const uintptr_t key = (uintptr_t)rope;
    void **known = sbp_map_slot(&graph->rules, &key, sizeof key);
    if (!*known) {
        double *frequencies = *known = SBP_NEW(graph->arena, double, sbp_rope_pairs(model));
        for (int64_t pair = 0; pair < sbp_rope_pairs(model); pair++)
            frequencies[pair] = frequency_of(rope, model, pair);
    }
    return *known;
}
