/* The search's tuning constants. None changes whether a plan is right: each trades the time of
 * planning against the chance of a faster plan. With each is the case that needs it. */
#ifndef SBP_PLANNER_SEARCH_TUNING_H
#define SBP_PLANNER_SEARCH_TUNING_H

#define SBP_BASELINE_MARGIN 1.01
#define SBP_AUTO_MARGIN 1.05
#define SBP_NEAR_BEST 1.05
#define SBP_NEAR_OWN 1.02
#define SBP_MEMORY_MARGIN 1.06
#define SBP_FAR_TOO_LARGE 1.5
#define SBP_COST_OF_HEADROOM 1.01
enum {
    SBP_AUTO_BUDGET = 12,
    SBP_EFFORT_OF_3_AXES = 8,
    SBP_MOST_OF_A_BASELINE = 8,
    SBP_MOST_REOPENED = 2,
    SBP_MOST_MISSES = 6,
    SBP_MOST_SMALLEST = 3,
    SBP_MOST_OPS = 3000,
    SBP_MOST_LOOSENED = 2,
    SBP_MOST_CORRECTIONS = 5,
    SBP_MOST_NARROWINGS = 6,
    SBP_SNUG = 256,
    SBP_LOOSE = 200,
    SBP_MISJUDGED = 100,
    SBP_BAND = 4,
    SBP_MEMORY_SLACK = 128,
    SBP_SAME_OBJECTIVE = 1000,
    SBP_EVERY_INTERLEAVE_UP_TO = 8,
    SBP_STRIDES_ON_2_AXES = 64,
    SBP_STRIDES_ON_3_AXES = 24,
    SBP_STRIDES_ON_4_AXES = 8,
    SBP_LEADING_BLOCKS = 2,
    SBP_TRAILING_BLOCKS = 2
};

#endif
