/* The search's tuning constants. None changes whether a plan or a bound is right: each trades the
 * time of planning against the chance of a faster plan. bench/search_quality.py and
 * bench/search_speed.py show both sides. "8B" is configs/llama_8b_64xh100.yaml, and "T5-11B"
 * configs/t5_11b_h100.yaml. A name that ends in ONE_IN is a divisor: 200 is 0.5%. */
#ifndef SBP_PLANNER_SEARCH_TUNING_H
#define SBP_PLANNER_SEARCH_TUNING_H

#include <stdint.h>

/* Work, as sbp_topology counts it. search.effort multiplies these. */

#define SBP_MS INT64_C(1000000)               /* about a millisecond of one core */
#define SBP_WORK_OF_BASELINES (8000 * SBP_MS) /* DeepSeek V3 on 2,048 devices takes over half */
#define SBP_WORK_OF_OPEN_LOOKS (1600 * SBP_MS)
#define SBP_WORK_OF_ROUGH_PLANS (700 * SBP_MS)
#define SBP_WORK_OF_POLISHING (1800 * SBP_MS)
#define SBP_WORK_OF_ONE_POLISH (250 * SBP_MS)
#define SBP_WORK_OF_THE_BOUND (200 * SBP_MS)
#define SBP_WORK_OF_THE_SMALLEST (100 * SBP_MS)
#define SBP_WORK_OF_A_COMPARISON (150 * SBP_MS)
#define SBP_WORK_OF_HEADROOM (300 * SBP_MS)
#define SBP_WORK_OF_A_SMALLER_CLUSTER (300 * SBP_MS)
/* A comparison and a smaller cluster get this part of what the screen has taken, too. */
#define SBP_COMPARISON_ONE_IN 10
#define SBP_FEWER_NODES_ONE_IN 12
/* After more than this, a smaller cluster is searched only if its estimate is faster as it is. */
#define SBP_WORK_OF_A_LONG_SCREEN (2500 * SBP_MS)
/* Those for open layouts are in full where the best estimate loses so much to the kernels' bound,
 * and the graph has no more ops. Else they shrink by about the square, down to these shares. */
#define SBP_LOSS_OF_FULL_BUDGET 0.4
#define SBP_OPS_OF_FULL_BUDGET 750
#define SBP_LEAST_BUDGET 0.05 /* also that of a hasty search */
#define SBP_BUDGET_OF_THE_LARGEST 0.1
/* From this effort on, no parallel config is passed over for a guess, and no polish is guided. */
#define SBP_THOROUGH_EFFORT 10

/* Jobs. Those that run at once know nothing of each other, and no more cores are used. */

#define SBP_LOOKS_AT_ONCE 16
#define SBP_SOLVES_AT_ONCE 4
/* After this, a look at open layouts tries no other exposure. */
#define SBP_WORK_OF_ONE_LOOK (60 * SBP_MS)
#define SBP_WORK_OF_SOME_LOOKS (2 * SBP_MS)

/* Listing. */

/* Beside expert parallelism, no sequence is split into fewer tokens a device for the sake of more
 * micro-batches. That is a third of the ways for DeepSeek V3 on 2,048 devices. */
#define SBP_LEAST_SPLIT_TOKENS 2048
#define SBP_MOST_OPEN_AXES 3
/* A longer list is made again, with each divisor so much further from the last. From the last ratio
 * on, that holds for powers of two as well. */
#define SBP_MOST_LISTED 40000
#define SBP_MOST_LOOKED_AT 2000000
#define SBP_THINNING 1.5
#define SBP_COARSEST_RATIO 8

/* Estimating. */

/* The like blocks that the reduced graph keeps before and after those that it leaves out. A
 * gradient takes two blocks to arrive: with one trailing block, T5-11B under FSDP is 6% off. */
#define SBP_LEADING_BLOCKS 2
#define SBP_TRAILING_BLOCKS 2
/* Experts' weights fill the queues for a block longer: DeepSeek V3 under FSDP would be 7% off. */
#define SBP_TRAILING_BLOCKS_OF_EXPERTS 3
/* Until a plan is solved, bounds are held against the best estimate times this. Baselines in a
 * pipeline of short chunks, as of mt5-xl in two stages, are estimated up to 2.5% high. */
#define SBP_NEAR_BEST 1.03
#define SBP_FAR_OFF 1.25   /* as estimates of one or two layers a chunk can be, on slow links */
#define SBP_DEEPENING 1.12 /* from one cutoff to the next, until there is an estimate to go by */
/* Of the memory, by which a step is guessed to grow if it is made to fit. */
#define SBP_POWER_OF_EXCESS 8
#define SBP_HOPELESS_EXCESS 100
/* How far over the memory a floor may be, since other cuts can take less. */
#define SBP_FLOOR_MARGIN 1.03
/* And an estimate, to be solved in its turn. */
#define SBP_MEMORY_MARGIN 1.06
/* The room that makes an estimate sure to fit is that margin. Experts' large buffers leave larger
 * holes: DeepSeek V3 under FSDP takes 7% more than its estimate. */
#define SBP_SURE_MARGIN_OF_EXPERTS 1.1
/* A search for any fit stops at an estimate with this much room. None was found so far off. */
#define SBP_BEYOND_DOUBT 1.2
/* An estimate so little over the memory recomputes no further layer: those of 8B are 1% high. */
#define SBP_MEMORY_SLACK_ONE_IN 128
/* Beyond this only powers of two are tried. mt5-xl in two stages gains 2.6% from one between. */
#define SBP_EVERY_INTERLEAVE_UP_TO 8
/* The blocks that a cut may lie from an even share of the time, as it must beside a large head. */
#define SBP_BAND 4
/* Where what comes once a step adds this part to it, cuts that count that are tried too. */
#define SBP_LONG_UPDATE_ONE_IN 5

/* The order of parallel configs under auto (screen/configs.c). A guess is raised by so much for
 * each look among the same stages and micro-batches, if nothing is known of its mesh, and for each
 * axis beyond two. No look is taken if it is so far above the best estimate. */
#define SBP_COST_OF_A_LOOK 1.015
#define SBP_COST_OF_UNKNOWN 1.1
#define SBP_COST_OF_AN_AXIS 1.02
/* Of a guess's loss to the kernels' bound, that a look may win back. */
#define SBP_HOPED_SHARE 0.7
#define SBP_DEAREST_RENT 512 /* over the first */
#define SBP_USUAL_INTERLEAVE 4
#define SBP_MOST_ESTIMATED_EXPOSURES 3
#define SBP_MOST_ESTIMATED_NARROWINGS 4

/* Choosing what to solve. */

/* A simulation may be this much below the mean of an estimate and its floor. */
#define SBP_ESTIMATE_MARGIN 1.01
#define SBP_MISS_MARGIN 1.02   /* of the memory, that like candidates' errors differ by */
#define SBP_MOST_OF_A_CONFIG 2 /* rough plans under auto, at one interleaving */
/* The share of a rough plan's loss to its kernels' bound that polishing may win back, and the most
 * of its step. */
#define SBP_POLISHED_SHARE 0.4
#define SBP_MOST_POLISHED 0.25
/* Estimates so near each other divide that share among them. */
#define SBP_SAME_ESTIMATE_ONE_IN 1000
/* Baselines are solved for the bound's sake while they hold it further below the step than this. */
#define SBP_WANTED_GAP 1.03
/* What a bound on layouts allows for other recomputation, and for layouts that move work off a
 * pipeline's busiest stage. mt5-xl on 14 a100-40gb gains 0.06%. */
#define SBP_GAIN_BESIDE_THE_OBJECTIVE 1.0025
/* Solves without a plan, while there is none at all. Pins that fail once mostly fail always. */
#define SBP_MOST_REFUSALS 8
/* The smallest, where no estimate fits. Llama 3.1 8B on 4 a100-40gb is 21% slower without. */
#define SBP_MOST_SMALLEST 3
/* Solves of a compared baseline's best estimates, and then of those that surely fit. The best three
 * of data parallelism all miss the memory for Qwen3-235B-A22B on 256 h100. */
#define SBP_HOPEFUL_COMPARISONS 3
#define SBP_SURE_COMPARISONS 2
/* A baseline within this part of auto's bound, as data parallelism often is, inherits its proof. */
#define SBP_SAME_OBJECTIVE_ONE_IN 1000
/* What headroom may cost, how many of the fastest plans are solved again for it, and how much
 * slower their rough plans may be. 8B gets 10% of its memory free for 0.4% of its step. */
#define SBP_COST_OF_HEADROOM 1.007
#define SBP_MOST_LOOSENED 2
#define SBP_ROUGH_HEADROOM 1.01

/* Smaller clusters. */

/* Those that get their work in full, and that may bring nothing after a far faster one. */
#define SBP_MOST_SMALLER_SCREENS 8
#define SBP_MOST_CLUSTERS_IN_VAIN 3
/* A plan may be so much faster than its cluster's best estimate, as flan-t5-base's with 7 samples
 * on 2 nodes of h100 is. So those within this of the best get a short search. */
#define SBP_LIKE_CLUSTERS 1.17
#define SBP_MOST_SMALLER_SEARCHES 4
#define SBP_SHORT_EFFORT 0.2

/* Fitting one candidate into memory. */

/* How much slower than on the best level a rough plan may be, and a polished one. Spare memory is
 * taken to be worth a fifth as much of the step. */
#define SBP_ROUGH_TOLERANCE 1.004
#define SBP_FINE_TOLERANCE 1.0002
#define SBP_SPARE_FOR_TIME 5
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

/* Polishing. */

/* A gap of this part of the objective calls for branch and bound, as when a few large tensors
 * decide what fits. */
#define SBP_LOOSE_ONE_IN 200
/* Uncharged traffic of this part of the step calls for another solve. Without that, mt5-xl on
 * 12 a100-40gb is 23% slower. */
#define SBP_MISJUDGED_ONE_IN 100
#define SBP_PRICES_OF_A_LIMIT 3 /* a solve under a limit takes as long as so many without */
#define SBP_BUSY_ONE_IN 5       /* of the step, for the network's own time to be weighed */
#define SBP_MOST_DRAWS_IN_VAIN 16
#define SBP_CLOSED_ONE_IN 400 /* a step so near its bound gets no more proposals */
/* The first and the finest stride through the recompute levels, as parts of them all. */
#define SBP_FIRST_STRIDES 16
#define SBP_FINEST_STRIDES 64
#define SBP_MOST_MOVED_CUTS 8 /* the chunks of a pipeline whose cuts are each moved */

#endif
