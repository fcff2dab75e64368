/* The flags that give Megatron-LM the frequencies of transformers' rotary position embedding. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "report/export/megatron.h"

static void add_whole(sbp_launch *l, const char *flag, const char *what, double number)
{
    int64_t whole = llround(fmin(fmax(number, 1), 1e18));
    sbp_launch_add_count(l, flag, whole);
    if ((double)whole != number)
        SBP_DIFFER(l, "it rounds RoPE's %s of %s to %" PRId64, what, sbp_number_text(number).text,
                   whole);
}

static void add_linear(sbp_launch *l, const sbp_rope *rope)
{
    add_whole(l, "--rotary-seq-len-interpolation-factor", "factor", rope->factor);
}

/* It leaves the frequencies as they are up to the model's own length. */
static void add_dynamic(sbp_launch *l, const sbp_rope *rope)
{
    (void)rope;
    if (l->model.sequence_length > l->model.positions)
        SBP_DIFFER(l,
                   "it has no dynamic scaling of RoPE, which this model applies past %" PRId64
                   " positions",
                   l->model.positions);
}

/* The scaling sets in between two wavelengths, which Megatron-LM fixes at Llama 3.1's. */
static void add_llama3(sbp_launch *l, const sbp_rope *rope)
{
    enum { SHORTEST = 2048, LONGEST = 8192 };
    sbp_launch_add(l, "--use-rope-scaling", NULL);
    sbp_launch_add_number(l, "--rope-scaling-factor", rope->factor);
    if (rope->original_positions != SHORTEST * rope->high_freq_factor ||
        rope->original_positions != LONGEST * rope->low_freq_factor)
        SBP_DIFFER(l, "its llama3 scaling of RoPE always has low_freq_factor 1, high_freq_factor 4 "
                      "and original_max_position_embeddings 8192");
}

/* Its attention factor is 1 + 0.1 mscale ln(factor), or 1 for a factor up to 1. */
static void add_yarn(sbp_launch *l, const sbp_rope *rope)
{
    sbp_launch_add_number(l, "--rotary-scaling-factor", rope->factor);
    add_whole(l, "--yarn-original-max-position-embeddings", "original length",
              rope->original_positions);
    sbp_launch_add_number(l, "--yarn-beta-fast", rope->beta_fast);
    sbp_launch_add_number(l, "--yarn-beta-slow", rope->beta_slow);
    sbp_launch_add_if(l, !rope->truncate, "--no-yarn-correction-range-round-to-int");
    if (rope->factor > 1) {
        double mscale = (rope->attention_factor - 1) / (0.1 * log(rope->factor));
        sbp_launch_add_number(l, "--mscale", round(mscale * 1e9) / 1e9);
    } else if (rope->attention_factor != 1) {
        SBP_DIFFER(l, "its YaRN has no attention_factor unless the factor is above 1");
    }
}

void sbp_launch_add_rope(sbp_launch *l)
{
    static const struct {
        const char *type;
        void (*add)(sbp_launch *l, const sbp_rope *rope);
    } scalings[] = {{"linear", add_linear},
                    {"dynamic", add_dynamic},
                    {"llama3", add_llama3},
                    {"yarn", add_yarn}};
    const sbp_rope *rope = &l->model.rope;
    sbp_launch_add(l, "--position-embedding-type",
                   strcmp(rope->type, "yarn") == 0 ? "yarn" : "rope");
    add_whole(l, "--rotary-base", "base", rope->base);
    for (int s = 0; s < SBP_COUNT(scalings); s++)
        if (strcmp(rope->type, scalings[s].type) == 0) {
            scalings[s].add(l, rope);
            return;
        }
    if (strcmp(rope->type, "unknown") == 0)
        SBP_DIFFER(l, "it gets plain RoPE, since sbp cannot make sense of this model's (check "
                      "rope_theta, rope_scaling and rope_parameters)");
    else if (strcmp(rope->type, "default") != 0)
        SBP_DIFFER(l, "it has no %s scaling of RoPE", rope->type);
}
