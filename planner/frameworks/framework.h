/* The software that is to run a plan. A framework is a row: what it can run, which the search keeps
 * to, what that costs there, and how it is launched. Any function may be NULL, where it is like
 * sbp.
 */
#ifndef SBP_PLANNER_FRAMEWORKS_FRAMEWORK_H
#define SBP_PLANNER_FRAMEWORKS_FRAMEWORK_H

#include <inttypes.h>

#include "planner/frameworks/launch.h"
#include "planner/layouts/strategy.h"

/* What a user may ask of a framework, besides degrees. */
typedef enum {
    SBP_HAS_LORA,
    SBP_HAS_FROZEN,
    SBP_HAS_FP8,
    SBP_HAS_FP16,
    SBP_HAS_HSDP,
    SBP_HAS_PLAIN_ATTENTION,
    SBP_HAS_LOSS_CHUNKS,
    SBP_HAS_GRADIENT_TYPES,
    SBP_HAS_TENSOR,
    SBP_HAS_EXPERT,
    SBP_HAS_PIPELINE
} sbp_feature;

#define SBP_FEATURE(name) (1U << SBP_HAS_##name)
#define SBP_OVERLAPS_OF(name) (1U << SBP_OVERLAP_##name)

struct sbp_framework {
    const char *name, *title; /* for parallel.target, and for messages */
    const char *version;      /* that it is priced and launched for */

    /* What it can run. */
    /* It has no other layouts than theirs, with one ZeRO stage for all parameters. A launch needs
     * this, since it is told only the degrees. The members up to check_request count only with it.
     */
    bool runs_only_baselines;
    const char *families; /* each between spaces; NULL for all that are built in */
    unsigned features;
    unsigned contexts; /* a bit for each sbp_context */
    /* check_request refuses a model or a key, and check a candidate. */
    sbp_status (*check_request)(const sbp_request *request, sbp_error *err);
    sbp_status (*check)(const sbp_request *request, const sbp_parallel *parallel,
                        const sbp_strategy *strategy, sbp_error *err);
    bool (*interleaves)(const sbp_request *request, int stages);
    unsigned zero_stages[2]; /* a bit for each, without a pipeline and with one */
    /* The recompute level from which it recomputes a layer in full (recompute.h). */
    int (*level_of)(const sbp_pipeline *pipeline, const sbp_model_facts *model, int layer);
    bool has_selective;

    /* What it costs. */
    sbp_software software;                  /* unless keys say otherwise */
    unsigned overlaps, compiled_overlaps;   /* that it can do; and besides, under torch.compile */
    unsigned fixed_overlaps;                /* that nothing turns off */
    const sbp_implementation *compiled_ops; /* NULL if it has no torch.compile */
    bool has_own_runs; /* its error is from published runs of itself, and not of similar software */
    bool has_own_attention;      /* sbp's kernel */
    double most_attention_share; /* the most that its attention reaches of a product's rate; or 0 */
    const char *stores_scores;   /* the families for which it has no fused attention */

    sbp_status (*launch)(sbp_launch *launch, sbp_error *err);
};

extern const sbp_framework sbp_megatron, sbp_torchtitan, sbp_transformers, sbp_deepspeed, sbp_torch;

const sbp_framework *sbp_framework_at(int index); /* sbp is the first; NULL past the last */
const sbp_framework *sbp_framework_find(const char *name); /* or NULL */

/* The last rows of any framework's ops under torch.compile. Chains of elementwise ops become one
 * kernel, which makes an activation again in backward. */
// clang-format off
#define SBP_COMPILED_OPS                                                                           \
    {.op = "silu", .module = "act_fn", .is_inlined = true},                                        \
    {.op = "mul", .module = "gate", .unsaved = 1},                                                 \
    {.op = "linear", .module = "gate", .is_selective = true},                                      \
    {.op = "softmax_terms", .working = {[1] = {.fp32 = 1}}},                                       \
    {0}
// clang-format on

static inline bool sbp_framework_has(const sbp_framework *framework, sbp_feature feature)
{
    return !framework->runs_only_baselines || sbp_has(framework->features, (int)feature);
}

sbp_status sbp_framework_check_request(const sbp_request *request, sbp_error *err);
sbp_status sbp_framework_check(const sbp_request *request, const sbp_parallel *parallel,
                               const sbp_strategy *strategy, sbp_error *err);

/* The ZeRO stages that it can run there, a bit each. */
unsigned sbp_framework_zero_stages(const sbp_request *request, const sbp_parallel *parallel,
                                   const sbp_strategy *strategy);

/* The cause, if it is the framework's, where no candidate of this strategy was listed. */
sbp_status sbp_framework_refuse(const sbp_request *request, const sbp_strategy *strategy,
                                sbp_error *err);

/* For a row's check. */
static inline sbp_status sbp_framework_check_even(const sbp_request *request, int64_t count,
                                                  const char *things, int64_t parts, sbp_error *err)
{
    if (count % parts == 0)
        return SBP_OK;
    return SBP_BAD_INPUT(err,
                         "%s needs even shards, and %" PRId64 " %s do not split over %" PRId64
                         " devices; they split over %s",
                         request->framework->title, count, things, parts,
                         sbp_divisors_text(count, 1).text);
}

#endif
