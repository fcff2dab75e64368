#include "models/import/model_file.h"

#include <string.h>

#include "formats/encoding.h"

#ifndef SBP_WITH_ONNX
sbp_status sbp_onnx_read(sbp_model_file *file, sbp_arena *arena, sbp_bytes bytes, sbp_error *err)
{
    (void)arena;
    (void)bytes;
    return SBP_BAD_INPUT(err,
                         "%s: this build reads no ONNX; install protobuf-c-compiler, "
                         "libprotobuf-c-dev and libonnx-dev, and build sbp again",
                         file->path);
}
#endif

#ifndef SBP_WITH_OPENVINO
sbp_status sbp_openvino_read(sbp_model_file *file, sbp_arena *arena, sbp_bytes bytes,
                             sbp_error *err)
{
    (void)arena;
    (void)bytes;
    return SBP_BAD_INPUT(
        err, "%s: this build reads no OpenVINO IR; install libexpat1-dev, and build sbp again",
        file->path);
}
#endif

typedef struct {
    const char *ending;
    sbp_model_reader *read;
    const char *advice; /* for a kind without a reader */
} kind;

static const char from_torch[] = "weights alone; give the folder with its config.json, or export "
                                 "the model with torch.onnx.export";

static const kind kinds[] = {
    {.ending = ".onnx", .read = sbp_onnx_read},
    {.ending = ".pbtxt", .read = sbp_graphdef_read},
    {.ending = ".xml", .read = sbp_openvino_read},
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

static const kind *kind_by_name(const char *path)
{
    for (int k = 0; k < SBP_COUNT(kinds); k++)
        if (sbp_path_ends_with(path, kinds[k].ending))
            return &kinds[k];
    return NULL;
}

static bool begins(sbp_bytes bytes, const char *start)
{
    return bytes.size >= strlen(start) && memcmp(bytes.data, start, strlen(start)) == 0;
}

/* An ONNX file begins with the tag of its field 1. */
static const kind *kind_by_content(sbp_bytes bytes)
{
    char start[32];
    const char *encoding = sbp_encoding_take(&bytes);
    if (encoding) {
        bytes.size = bytes.size < sizeof start / 2 ? bytes.size : sizeof start / 2;
        bytes = (sbp_bytes){start, sbp_text_decode_part(start, encoding, bytes)};
    }
    const char *ending = begins(bytes, "\x08")                             ? ".onnx"
                         : begins(bytes, "node {")                         ? ".pbtxt"
                         : begins(bytes, "<?xml") || begins(bytes, "<net") ? ".xml"
                                                                           : "";
    return kind_by_name(ending);
}

bool sbp_is_model_path(const char *path)
{
    return kind_by_name(path);
}

bool sbp_is_model_content(sbp_bytes bytes)
{
    return kind_by_content(bytes);
}

typedef struct {
    sbp_model_reader *read;
    sbp_model_file *file;
    sbp_arena *arena;
    sbp_bytes bytes;
} job;

static sbp_status run(void *context, sbp_error *err)
{
    const job *j = context;
    return j->read(j->file, j->arena, j->bytes, err);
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
    if (begins(bytes, "version https://git-lfs"))
        return SBP_BAD_INPUT(err, "%s is a Git LFS pointer, and not the model; run git lfs pull",
                             path);
    const kind *own = kind_by_name(path) ? kind_by_name(path) : kind_by_content(bytes);
    if (!own || !own->read)
        return SBP_BAD_INPUT(err, "%s is %s", path,
                             own ? own->advice
                                 : "no model file that sbp reads; give a .onnx, a .pbtxt, an .xml, "
                                   "or a Hugging Face config.json or folder");
    enum { BASE_BYTES = 256 << 20, BYTES_A_BYTE = 64 };
    double ration = BASE_BYTES + (double)BYTES_A_BYTE * (double)bytes.size;
    bool ran_out = false;
    sbp_status status = sbp_arena_ration(
        &ran_out, arena, ration, run,
        &(job){.read = own->read, .file = file, .arena = arena, .bytes = bytes}, err);
    return ran_out ? SBP_BAD_INPUT(err, "%s expands to more than %s; is it damaged?", path,
                                   sbp_bytes_text((int64_t)ration).text)
                   : status;
}
