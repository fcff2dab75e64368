/* sbp.torch.apply, which runs sbp's own schedule with a call of PyTorch's for each instruction. */
#include "planner/frameworks/framework.h"

/* The loss takes the logits to fp32 a sixteenth at a time. */
#define LOSS                                                                                       \
    {.op = "row_max", .more_launches = {1, 0}},                                                    \
        {.op = "softmax_terms",                                                                    \
         .working = {{.fp32 = 1.0 / 16}, {.fp32 = 1.0 / 16}},                                      \
         .moved = {{.fp32 = 6}, {.fp32 = 8}},                                                      \
         .more_launches = {50, 100}},                                                              \
    {                                                                                              \
        .op = "cross_entropy", .more_launches = { 6, 8 }                                           \
    }

/* The rest is what any mode runs eagerly. A router is a few ops on small tensors. */
#define EAGER                                                                                      \
    LOSS, {.op = "linear", .is_unpadded = true, .more_launches = {0, 1}},                          \
        {.op = "matmul", .is_unpadded = true, .more_launches = {0, 1}},                            \
        {.op = "transpose", .is_inlined = true}, {.op = "attention", .more_launches = {1, 3}},     \
        {.op = "dot_attention", .more_launches = {1, 3}},                                          \
        {.op = "dropout", .kept.fp32 = 0.25, .moved = {{.fp32 = 0.25}, {.fp32 = 0.25}}},           \
        {.op = "route", .more_launches = {16, 12}}, {.op = "spread", .more_launches = {10, 4}},    \
        {.op = "dispatch", .is_by_output = true, .moved = {[1] = {.own = 1}}},                     \
    {                                                                                              \
        .op = "combine", .moved = { {.own = 1} }                                                   \
    }

static const sbp_implementation ops[] = {
    EAGER,
    /* Backward runs these again, and so saves only their inputs. */
    {.op = "rms_norm",
     .working = {[1] = {.own = 1}},
     .moved = {[1] = {.own = 3}},
     .more_launches = {0, 2}},
    {.op = "glu",
     .is_by_output = true,
     .working = {{.own = 1}, {.own = 4}},
     .moved = {{.own = 5}, {.own = 15}},
     .more_launches = {2, 6}},
    {.op = "rotary",
     .working = {{.own = 3}, {.own = 3}},
     .moved = {{.own = 8}, {.own = 13}},
     .more_launches = {4, 9}},
    {0}};

static const sbp_implementation compiled_ops[] = {EAGER, {0}};

#define OVERLAPS (SBP_OVERLAPS_OF(GRAD) | SBP_OVERLAPS_OF(PARAM))

const sbp_framework sbp_torch = {.name = "torch",
                                 .title = "sbp.torch.apply on PyTorch",
                                 .version = "2.16",
                                 .software = {SBP_PLAIN_FACTORS, .is_eager = true,
                                              .implementations = ops,
                                              .constant[SBP_HOST_TIME] = 25e-6,
                                              .constant[SBP_SLACK] = 0.08, .overlap = OVERLAPS},
                                 .overlaps = OVERLAPS,
                                 .fixed_overlaps = OVERLAPS,
                                 .compiled_ops = compiled_ops};
