#include "formats/model_folder.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>

#include "formats/safetensors.h"

const char *const sbp_file_names[SBP_FILES] = {
    [SBP_FILE_CONFIG] = "config.json",
    [SBP_FILE_WEIGHTS] = "model.safetensors",
    [SBP_FILE_BASE_CONFIG] = "base_config.json",
    [SBP_FILE_ADAPTER_CONFIG] = "adapter_config.json",
    [SBP_FILE_ADAPTERS] = "adapter_model.safetensors",
    [SBP_FILE_PIECES] = "spiece.model",
    [SBP_FILE_TOKENIZER] = "tokenizer.json",
    [SBP_FILE_TOKENIZER_CONFIG] = "tokenizer_config.json",
    [SBP_FILE_SPECIAL_TOKENS] = "special_tokens_map.json",
    [SBP_FILE_ADDED_TOKENS] = "added_tokens.json",
    [SBP_FILE_VOCABULARY] = "vocab.json",
    [SBP_FILE_MERGES] = "merges.txt",
    [SBP_FILE_CHAT_TEMPLATE] = "chat_template.jinja",
    [SBP_FILE_GENERATION] = "generation_config.json",
    [SBP_FILE_PREPROCESSOR] = "preprocessor_config.json",
    [SBP_FILE_CARD] = "README.md",
    [SBP_FILE_LICENSE] = "LICENSE",
    [SBP_FILE_LICENSE_TEXT] = "LICENSE.txt",
    [SBP_FILE_NOTICE] = "NOTICE",
    [SBP_FILE_MOMENTS] = "optimizer.safetensors",
    [SBP_FILE_STATE] = "training.json"};

const char *sbp_folder_file(sbp_arena *arena, const char *folder, sbp_checkpoint_file file)
{
    return sbp_path_join(arena, folder, sbp_file_names[file]);
}

sbp_status sbp_folder_read(sbp_bytes *out, sbp_arena *arena, const char *folder,
                           sbp_checkpoint_file file, sbp_checkpoint_file anchor, sbp_error *err)
{
    const char *path = sbp_folder_file(arena, folder, file);
    if (!sbp_path_is_taken(path))
        return SBP_OK;
    if (!sbp_path_inside(arena, sbp_folder_file(arena, folder, anchor), sbp_file_names[file]))
        return SBP_BAD_INPUT(
            err, "%s is a link that leads out of its folder; put a copy in its place", path);
    return sbp_file_read(out, arena, path, SBP_MOST_FILE_BYTES, err);
}

/* The surest first. */
static const char *const weights_patterns[] = {"model*.safetensors*",
                                               "*model*.bin*",
                                               "*weights*.bin",
                                               "*.h5",
                                               "*.onnx",
                                               "*.pdparams",
                                               "model*.npz",
                                               "model*.pkl",
                                               "*.msgpack*",
                                               "*.safetensors*",
                                               "*.ckpt*",
                                               "*.gguf*",
                                               "*.pt",
                                               "*.pth"};

static bool names_weights(const char *name)
{
    for (int p = 0; p < SBP_COUNT(weights_patterns); p++)
        if (fnmatch(weights_patterns[p], name, FNM_PERIOD) == 0)
            return true;
    return false;
}

const char *sbp_folder_any_weights(sbp_arena *arena, const char *folder, const char *spared)
{
    const sbp_paths names = sbp_folder_list(arena, folder);
    for (int p = 0; p < SBP_COUNT(weights_patterns); p++)
        for (int i = 0; i < names.count; i++)
            if (fnmatch(weights_patterns[p], names.at[i], FNM_PERIOD) == 0 &&
                !sbp_path_is_same(sbp_path_join(arena, folder, names.at[i]), spared))
                return sbp_path_join(arena, folder, names.at[i]);
    return NULL;
}

/* Another program may write a training.json too, but none with our optimizer's file beside it. */
const char *sbp_folder_checkpoint_of(sbp_arena *arena, const char *path)
{
    char real[PATH_MAX];
    if (!realpath(path, real))
        return NULL;
    const char *folder = sbp_path_beside(arena, real, "");
    bool is_own = false;
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        is_own |= sbp_path_is_same(sbp_folder_file(arena, folder, f), real);
    return is_own && sbp_path_exists(sbp_folder_file(arena, folder, SBP_FILE_STATE)) &&
                   sbp_path_exists(sbp_folder_file(arena, folder, SBP_FILE_MOMENTS))
               ? folder
               : NULL;
}

bool sbp_folder_holds(sbp_arena *arena, const char *folder, const char *path)
{
    bool holds = false;
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        holds |= sbp_path_is_same(sbp_folder_file(arena, folder, f), path);
    const sbp_paths names = sbp_folder_list(arena, folder);
    for (int i = 0; i < names.count; i++)
        holds |= names_weights(names.at[i]) &&
                 sbp_path_is_same(sbp_path_join(arena, folder, names.at[i]), path);
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_safetensors weights; /* an index may give its files any names */
    if (sbp_safetensors_open_model(&weights, scratch,
                                   sbp_folder_file(arena, folder, SBP_FILE_CONFIG), NULL) == SBP_OK)
        for (int t = 0; t < weights.tensors.count; t++)
            holds |= sbp_path_is_same(weights.tensors.at[t].path, path);
    sbp_arena_free(scratch);
    return holds;
}
