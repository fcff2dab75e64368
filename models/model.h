/* A model, as the search sees it: a source of graphs. It is built in, imported from a file or a
 * config, or a caller's own. */
#ifndef SBP_MODELS_MODEL_H
#define SBP_MODELS_MODEL_H

#include <string.h>

#include "models/facts.h"
#include "models/families/family.h"
#include "models/import/import.h"

typedef struct {
    const char *type;         /* for reports */
    const sbp_graph *graph;   /* of one micro-batch */
    const sbp_import *import; /* NULL unless it is imported */
    bool is_resizable;        /* it has graphs for micro-batches of other sizes */
    /* A PyTorch module has the facts' batch and precision, and the user's ops with their rules. */
    bool is_module;
    sbp_words rules;
    /* NULL unless it is built in. Only then is there the rest. */
    const sbp_family *family;
    sbp_t5 t5;
    sbp_batch_spec batch;
    sbp_model_facts facts;
    sbp_lora lora;
    /* These two are of an imported model too. */
    sbp_words frozen; /* globs */
    bool is_fp8;
    const sbp_implementation *implementations; /* a framework's, ended by {0}; or NULL */
    /* A key that gives attention an unusual mask or scale, with its value and place; or NULL. */
    const char *unusual_key, *unusual_where;
    double z_loss;
    const char *obstacle; /* why sbp train cannot run it, and what to do; or NULL */
} sbp_model;

static inline bool sbp_model_is_causal(const sbp_model *model)
{
    return model->family && model->family->architecture->is_decoder_only;
}

/* A built-in model's or a module's graph, for a micro-batch of so many samples. */
sbp_status sbp_model_build(const sbp_graph **out, sbp_arena *arena, const sbp_model *model,
                           int64_t samples, sbp_error *err);

/* The most that it can be built for, which the dense shapes of its experts' rows limit. */
int64_t sbp_model_most_samples(const sbp_model *model);

/* Freezes parameters, puts products into fp8 and gives ops their implementations, in a graph that
 * has its layers. */
void sbp_model_finish(sbp_graph *graph, const sbp_model *model);

/* initial.c: gives each parameter the normal distribution of its first values, as transformers or
 * PEFT would. Without a family, a weight's variance is 1 over the number of terms that it sums. */
void sbp_model_set_initial(sbp_graph *graph, const sbp_model *model);

/* Whether it is one of the adapters that train.lora adds. */
static inline bool sbp_model_adds(const sbp_model *model, const sbp_tensor *tensor)
{
    return model->lora.rank && tensor->kind == SBP_TENSOR_PARAMETER &&
           strstr(tensor->name, ".lora_");
}

/* The same sizes, as every family has them. */
sbp_model_facts sbp_facts_of_t5(const sbp_t5 *m);

#endif
