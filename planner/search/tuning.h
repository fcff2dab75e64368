/* The search's tuning constants. None changes whether a plan is right: each trades the time of
 * planning against the chance of a faster plan. With each is the case that needs it. "8B" is
 * configs/llama_8b_64xh100.yaml, and "T5-11B" configs/t5_11b_h100.yaml. A name that ends in ONE_IN
 * is a divisor: 200 is 0.5%. */
#ifndef SBP_PLANNER_SEARCH_TUNING_H
#define SBP_PLANNER_SEARCH_TUNING_H

/* Listing. */

/* Beside expert parallelism, no sequence is split into fewer tokens a device for the sake of more
 * micro-batches. That is a third of the ways for DeepSeek V3 on 2,048 devices. */
#define SBP_LEAST_SPLIT_TOKENS 2048

/* Estimating. */

/* The like blocks that the reduced graph keeps before and after those that it leaves out. A
 * gradient takes two blocks to arrive: with one trailing block, T5-11B under FSDP is 6% off. */
#define SBP_LEADING_BLOCKS 2
#define SBP_TRAILING_BLOCKS 2
/* Experts' weights fill the queues for a block longer: DeepSeek V3 under FSDP would be 7% off. */
#define SBP_TRAILING_BLOCKS_OF_EXPERTS 3
/* How far above the best of all, and of its own baseline, an estimate is kept. To be solved, it
 * must be within the margins below too, and the budget. Baselines in a pipeline of short chunks, as
 * of mt5-xl in two stages, are estimated up to 2.5% high. */
#define SBP_NEAR_BEST 1.05
#define SBP_NEAR_OWN 1.02
/* How far over the memory an estimate may be and still be solved, since the solver can save some.
 * Without it Llama 2 7B on 8 a100-40gb is 5% slower. */
#define SBP_MEMORY_MARGIN 1.06
/* The room that makes an estimate sure to fit is that margin. Experts' large buffers leave larger
 * holes: DeepSeek V3 under FSDP takes 7% more than its estimate. */
#define SBP_SURE_MARGIN_OF_EXPERTS 1.1
/* A search for any fit stops at an estimate with this much room. None was found so far off. */
#define SBP_BEYOND_DOUBT 1.2
/* An estimate so little over the memory recomputes no further layer: those of 8B are 1% high. */
#define SBP_MEMORY_SLACK_ONE_IN 128
/* Finer chunks may balance the weights, but hold more activations, and never save so much. */
#define SBP_FAR_TOO_LARGE 1.5
/* Beyond this only powers of two are tried. mt5-xl in two stages gains 2.6% from one between. */
#define SBP_EVERY_INTERLEAVE_UP_TO 8
/* The blocks that a cut may lie from an even share of the time, as it must beside a large head. */
#define SBP_BAND 4

/* Choosing what to solve. */

/* How much slower than the best plan an estimate may be, to be solved under auto, which may improve
 * on it, and as it is. With no margin flan-t5-base on 16 h100 is 0.6% slower, and ALBERT 0.1%. */
#define SBP_AUTO_MARGIN 1.05
#define SBP_BASELINE_MARGIN 1.01
/* What auto may spend. A mesh costs its number of axes, but a third makes a solve ten times as
 * slow. The best plans of 8B and of that flan-t5-base are not in the first config. */
#define SBP_AUTO_BUDGET 12
#define SBP_EFFORT_OF_3_AXES 8
/* Up to this gain by a third axis, a mesh of two is solved first. Without that, planning
 * configs/llama_405b_16k_h100.yaml takes six times as long, and its step is no shorter. */
#define SBP_GAIN_OF_THIRD_AXIS 1.02
/* On more axes than this, which only experts and HSDP list, baselines are solved as they are. */
#define SBP_MOST_SEARCHED_AXES 3
/* The candidates of one baseline that are solved as they are: 8B has six within 0.1%. */
#define SBP_MOST_OF_A_BASELINE 8
/* And again with ZeRO open, for memory that lies between two stages of it. */
#define SBP_MOST_REOPENED 2
/* Solves of doubtful candidates that then did not fit. Many alike can be just too large. */
#define SBP_MOST_MISSES 6
/* The smallest, where no estimate fits. Llama 3.1 8B on 4 a100-40gb is 21% slower without. */
#define SBP_MOST_SMALLEST 3
/* A graph of more ops gets fewer of all those solves, which keeps 320 layers to seconds. */
#define SBP_MOST_OPS 3000
/* A baseline within this part of auto's bound, as data parallelism often is, inherits its proof. */
#define SBP_SAME_OBJECTIVE_ONE_IN 1000
/* What headroom may cost, and how many of the fastest plans are solved again for it. 8B gets 10% of
 * its memory free for 0.4% of its step. */
#define SBP_COST_OF_HEADROOM 1.01
#define SBP_MOST_LOOSENED 2

/* Fitting one candidate into memory. */

/* Moves of a layer off the fullest stage, for a pipeline that is up to so much too large. The holes
 * between buffers are not estimated there: Llama 3.1 8B under FSDP in four stages is 4% larger. */
#define SBP_MOST_RECUTS 2
#define SBP_RECUT_MARGIN 1.15
/* Of the solver's limit, by what the schedule's peak has besides. After one, T5-11B in 24 GiB is
 * 23% slower. A plan that is so near the limit is not loosened. */
#define SBP_MOST_CORRECTIONS 5
#define SBP_SNUG_ONE_IN 256
/* Halvings of the largest operands, where a gathered weight is what does not fit. */
#define SBP_MOST_NARROWINGS 6
/* A gap of this part of the objective calls for branch and bound, as when a few large tensors
 * decide what fits. */
#define SBP_LOOSE_ONE_IN 200
/* Uncharged traffic of this part of the objective calls for another solve. Without that, mt5-xl on
 * 12 a100-40gb is 23% slower. */
#define SBP_MISJUDGED_ONE_IN 100
/* The finest stride through the recompute levels, as a part of them all. With halves, T5-11B in
 * 24 GiB is 9% slower. On more axes each solve takes too long for so many. */
#define SBP_STRIDES_ON_2_AXES 64
#define SBP_STRIDES_ON_3_AXES 24
#define SBP_STRIDES_ON_4_AXES 8

#endif
