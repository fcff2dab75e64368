/* The built-in models. A family is a model_type of transformers, and an architecture the code that
 * builds it and its kin. */
#ifndef SBP_MODELS_FAMILIES_FAMILY_H
#define SBP_MODELS_FAMILIES_FAMILY_H

#include "models/families/t5.h"
#include "models/families/transformer.h"

typedef struct {
    sbp_stack_builder *add; /* NULL for T5, which has two stacks */
    bool is_decoder_only, has_rope;
    const char *heads_key, *positions_key; /* the latter NULL if any length will do */
    const char *classes[2], *parts; /* how transformers' names for the whole model end; its parts */
} sbp_architecture;

extern const sbp_architecture sbp_t5_architecture, sbp_gpt2_architecture, sbp_decoder_architecture,
    sbp_bert_architecture, sbp_albert_architecture;

typedef struct {
    const char *name;
    const sbp_architecture *architecture;
    const char *keys; /* of driver/config/model_keys.def that it reads, each between spaces */
    /* The defaults of its config class, in whichever of the two its architecture takes. */
    sbp_model_facts facts;
    sbp_t5 t5;
    /* Which layers have the mixer `local` and not full attention, unless layer_types lists them.
     * NULL if none can. */
    bool (*is_local)(const sbp_model_facts *model, int64_t layer, bool has_rope);
    sbp_mixer local;
    const char *trained_as;   /* transformers' class; NULL if sbp train cannot run it */
    const char *pad_token_id; /* its default, or ""; NULL if the embedding has no row for padding */
    bool has_window_switch;   /* use_sliding_window turns the window on */
} sbp_family;

const sbp_family *sbp_family_at(int index);          /* NULL past the last */
const sbp_family *sbp_family_find(const char *name); /* or NULL */
bool sbp_family_is_among(const sbp_family *family, const char *names /* each between spaces */);

#endif
