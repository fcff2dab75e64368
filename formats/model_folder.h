/* The files of a Hugging Face model's folder. A checkpoint is one, with two files more. */
#ifndef SBP_FORMATS_MODEL_FOLDER_H
#define SBP_FORMATS_MODEL_FOLDER_H

#include "formats/file.h"

typedef enum {
    SBP_FILE_CONFIG,
    SBP_FILE_WEIGHTS,
    SBP_FILE_BASE_CONFIG, /* in place of the first, where adapters are saved without their model */
    SBP_FILE_ADAPTER_CONFIG, /* PEFT's two */
    SBP_FILE_ADAPTERS,
    SBP_FILE_PIECES, /* the tokenizer's, up to the model's others */
    SBP_FILE_TOKENIZER,
    SBP_FILE_TOKENIZER_CONFIG,
    SBP_FILE_SPECIAL_TOKENS,
    SBP_FILE_ADDED_TOKENS,
    SBP_FILE_VOCABULARY,
    SBP_FILE_MERGES,
    SBP_FILE_CHAT_TEMPLATE,
    SBP_FILE_GENERATION, /* the model's others, which a checkpoint only hands on */
    SBP_FILE_PREPROCESSOR,
    SBP_FILE_CARD, /* these four are about the weights, and no program reads them */
    SBP_FILE_LICENSE,
    SBP_FILE_LICENSE_TEXT,
    SBP_FILE_NOTICE,
    SBP_FILE_MOMENTS, /* from here on, transformers does not read them */
    SBP_FILE_STATE,
    SBP_FILES
} sbp_checkpoint_file;

extern const char *const sbp_file_names[SBP_FILES];

static inline bool sbp_file_has_tensors(sbp_checkpoint_file file)
{
    return file == SBP_FILE_WEIGHTS || file == SBP_FILE_ADAPTERS || file == SBP_FILE_MOMENTS;
}

const char *sbp_folder_file(sbp_arena *arena, const char *folder, sbp_checkpoint_file file);

/* Reads a file whose copy will go into checkpoints, so it must lie beside `anchor`, and not be a
 * link to elsewhere. `out` stays as it is if the file is absent. */
sbp_status sbp_folder_read(sbp_bytes *out, sbp_arena *arena, const char *folder,
                           sbp_checkpoint_file file, sbp_checkpoint_file anchor, sbp_error *err);

/* A file whose name is one that weights have, in any format; NULL if there is none. It
 * passes over `spared`, which may be NULL. */
const char *sbp_folder_any_weights(sbp_arena *arena, const char *folder, const char *spared);

/* The real folder of `path`, if that is a file of a checkpoint under any name; else NULL. */
const char *sbp_folder_checkpoint_of(sbp_arena *arena, const char *path);

/* Whether `path` is one of the model's files, under any name. */
bool sbp_folder_holds(sbp_arena *arena, const char *folder, const char *path);

#endif
