/* transformers 5 does not always run the steps of a tokenizer.json. Its classes for some models
 * take only the vocabulary, the merges and the post-processor from there, and bring the rest. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_CLASSES_H
#define SBP_RUNTIME_TOKENIZER_BPE_CLASSES_H

#include "formats/model_folder.h"
#include "formats/value.h"

/* A tokenizer's files, and what its class makes of them. What is absent is a null value. */
typedef struct {
    const sbp_value *root;                  /* tokenizer.json */
    const sbp_value *config, *map, *listed; /* tokenizer_config, special_tokens_map, added_tokens */
    const sbp_value *steps;                 /* in the form of the root, which it may be */
    const sbp_value *defaults;              /* the class's special tokens, as a config has them */
    bool drops_post_processor;
    const char *unsuited_class; /* one that transformers would take, and sbp does not; or NULL */
} sbp_bpe_source;

/* Chooses the class as AutoTokenizer does in a folder whose config.json has this `model_type`. */
sbp_status sbp_bpe_source_read(sbp_bpe_source *out, sbp_arena *arena,
                               const sbp_bytes file[SBP_FILES], const char *model_type,
                               sbp_error *err);

#endif
