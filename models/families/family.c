#include "models/families/family.h"

#include <string.h>

#include "models/families/decoder.h"

#define DECODER_ONLY                                                                               \
    .is_decoder_only = true, .classes = {"ForCausalLM", "LMHeadModel"},                            \
    .parts = "decoder and output head"
#define HEADS .heads_key = "model.num_attention_heads"
#define POSITIONS .positions_key = "model.max_position_embeddings"
#define PRETRAINING                                                                                \
    .classes = {"ForPreTraining"},                                                                 \
    .parts = "encoder, pooler, and the heads for tokens and for sentences"
#define MASKED .classes = {"ForMaskedLM"}, .parts = "encoder and the head for tokens"

const sbp_architecture sbp_t5_architecture = {.heads_key = "model.num_heads",
                                              .classes = {"ForConditionalGeneration", "WithLMHead"},
                                              .parts = "encoder, decoder and output head"};
const sbp_architecture sbp_gpt2_architecture = {.add = sbp_gpt2,
                                                .heads_key = "model.n_head",
                                                .positions_key = "model.n_positions",
                                                DECODER_ONLY};
const sbp_architecture sbp_decoder_architecture = {
    .add = sbp_decoder, .has_rope = true, HEADS, DECODER_ONLY};
const sbp_architecture sbp_bert_architecture = {.add = sbp_bert, HEADS, POSITIONS, PRETRAINING};
const sbp_architecture sbp_albert_architecture = {.add = sbp_albert, HEADS, POSITIONS, PRETRAINING};
static const sbp_architecture roberta = {.add = sbp_roberta, HEADS, POSITIONS, MASKED};
static const sbp_architecture modernbert = {.add = sbp_decoder, .has_rope = true, HEADS, MASKED};
static const sbp_architecture bloom = {
    .add = sbp_decoder, .heads_key = "model.n_head", DECODER_ONLY};
static const sbp_architecture opt = {.add = sbp_decoder, HEADS, POSITIONS, DECODER_ONLY};

/* The patterns of local layers. */
#define PATTERN(name, test)                                                                        \
    static bool name(const sbp_model_facts *m, int64_t layer, bool has_rope)                       \
    {                                                                                              \
        (void)m, (void)layer, (void)has_rope;                                                      \
        return test;                                                                               \
    }
PATTERN(after_full_layers, layer >= m->full_layers)
PATTERN(but_last_of_period, (layer + 1) % m->period != 0)
PATTERN(but_first_of_period, layer % m->period != 0)
PATTERN(even_and_early, layer % 2 == 0 && layer < m->full_layers)
PATTERN(with_rope, has_rope)
PATTERN(without_rope, !has_rope)

/* A size that is 0 follows from the others, as in transformers. */
static const sbp_family families[] = {
#include "models/families/families.def"
};

const sbp_family *sbp_family_at(int index)
{
    return index < SBP_COUNT(families) ? &families[index] : NULL;
}

const sbp_family *sbp_family_find(const char *name)
{
    int f = 0;
    while (f < SBP_COUNT(families) && strcmp(families[f].name, name) != 0)
        f++;
    return sbp_family_at(f);
}

bool sbp_family_is_among(const sbp_family *family, const char *names)
{
    return strstr(names, sbp_text_of(" %s ", family->name).text);
}
