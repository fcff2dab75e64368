/* RoPE's frequencies, under each of transformers' ways to scale them. */
#ifndef SBP_MODELS_FAMILIES_ROPE_H
#define SBP_MODELS_FAMILIES_ROPE_H

#include "libsbp/graph.h"
#include "models/facts.h"

int64_t sbp_rope_pairs(const sbp_model_facts *model); /* that turn, in a head */

/* One for each pair, in radians per position. The graph keeps them. */
const double *sbp_rope_frequencies(sbp_graph *graph, const sbp_rope *rope,
                                   const sbp_model_facts *model);

#endif
