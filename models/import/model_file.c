#include "models/import/model_file.h"

typedef struct {
    const char *ending;
    sbp_model_reader *read;
    const char *missing; /* in place of a reader that this build lacks */
    const char *advice;  /* for a format that sbp never reads */
} file_format;

static const char from_torch[] = "weights alone; give the folder with its config.json, or plan "
                                 "the module itself with sbp.plan(model, inputs=...)";

static const file_format formats[] = {
#ifdef SBP_WITH_ONNX
    {.ending = ".onnx", .read = sbp_onnx_read},
#else
    {.ending = ".onnx",
     .missing = "ONNX; install protobuf-c-compiler, libprotobuf-c-dev and libonnx-dev"},
#endif
#ifdef SBP_WITH_OPENVINO
    {.ending = ".xml", .read = sbp_openvino_read},
#else
    {.ending = ".xml", .missing = "OpenVINO IR; install libexpat1-dev"},
#endif
    {.ending = ".pbtxt", .read = sbp_graphdef_read},
    {.ending = ".sbp-module", .read = sbp_torch_read},
    {.ending = ".pb",
     .advice = "binary, and sbp reads a GraphDef as text; write it with "
               "tf.io.write_graph(graph_def, \".\", \"model.pbtxt\", as_text=True)"},
    {.ending = ".bin",
     .advice = "weights alone; give the .xml of an OpenVINO IR, or the config.json of a "
               "Hugging Face model"},
    {.ending = ".safetensors", .advice = from_torch},
    {.ending = ".pt", .advice = from_torch},
    {.ending = ".pth", .advice = from_torch},
};

static const file_format *format_by_name(const char *path)
{
    for (int k = 0; k < SBP_COUNT(formats); k++)
        if (sbp_path_ends_with(path, formats[k].ending))
            return &formats[k];
    return NULL;
}

bool sbp_is_model_path(const char *path)
{
    return format_by_name(path);
}

bool sbp_is_model_content(sbp_bytes bytes)
{
    return *sbp_content_ending(bytes);
}

static sbp_status read_rationed(sbp_model_file *file, sbp_arena *arena, sbp_model_reader *read,
                                sbp_bytes bytes, sbp_error *err)
{
    enum { BASE_BYTES = 256 << 20, BYTES_PER_BYTE = 64 };
    double ration = BASE_BYTES + (double)BYTES_PER_BYTE * (double)bytes.size;
    sbp_status status;
    sbp_arena_ration(arena, ration);
    SBP_GUARD(status, arena, err, read(file, arena, bytes, err));
    if (sbp_arena_end_ration(arena))
        return SBP_BAD_INPUT(err, "%s expands to more than %s; is it damaged?", file->path,
                             sbp_bytes_text((int64_t)ration).text);
    return status;
}

sbp_status sbp_model_file_read(const sbp_model_file **out, sbp_arena *arena, const char *path,
                               const sbp_bytes *piped, sbp_error *err)
{
    sbp_model_file *file = SBP_NEW(arena, sbp_model_file, 1);
    sbp_bytes bytes = piped ? *piped : (sbp_bytes){0};
    *file = (sbp_model_file){.path = sbp_print(arena, "%s", path), .functions.arena = arena};
    *out = file;
    if (!piped)
        SBP_TRY(sbp_file_map(&bytes, arena, path, err));
    if (sbp_bytes_begin(bytes, "version https://git-lfs"))
        return SBP_BAD_INPUT(err, "%s is a Git LFS pointer, and not the model; run git lfs pull",
                             path);
    const file_format *own =
        format_by_name(sbp_is_model_path(path) ? path : sbp_content_ending(bytes));
    if (own && own->missing)
        return SBP_BAD_INPUT(err, "%s: this build reads no %s, and build sbp again", path,
                             own->missing);
    if (!own || !own->read)
        return SBP_BAD_INPUT(err, "%s is %s", path,
                             own ? own->advice
                                 : "no model file that sbp reads; give a .onnx, a .pbtxt, an .xml, "
                                   "or a Hugging Face config.json or folder");
    return read_rationed(file, arena, own->read, bytes, err);
}
