/* All that a tokenizer.json says to do around its vocabulary and merges. */
#ifndef SBP_RUNTIME_TOKENIZER_BPE_PIPELINE_H
#define SBP_RUNTIME_TOKENIZER_BPE_PIPELINE_H

#include "formats/value.h"
#include "runtime/tokenizer/bpe/model.h"
#include "runtime/tokenizer/bpe/steps.h"

typedef struct {
    sbp_text_steps normalizer, pre_tokenizer;
    sbp_bpe_options options;
    const char *space; /* what stands for one in tokens, or NULL */
    int64_t start_id;  /* -1 if there is none */
} sbp_bpe_pipeline;

/* Both refuse a step that is not supported, by its name. The first appends. */
sbp_status sbp_pipeline_read_steps(sbp_bpe_pipeline *pipeline, const sbp_value *root,
                                   sbp_error *err);
sbp_status sbp_pipeline_read_start(sbp_bpe_pipeline *pipeline, const sbp_value *root,
                                   sbp_error *err);

/* Whether its pre-tokenizer or its decoder has a ByteLevel step. */
bool sbp_pipeline_is_byte_level(const sbp_value *root);

#endif
