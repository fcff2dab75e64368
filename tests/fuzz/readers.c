/* Gives a fuzzer's input to the reader that SBP_FUZZ_READER names, and then uses what was read as
 * the commands do. Any result is right but a crash, a leak, a hang, or a failure without words. */
#include "tests/fuzz/readers.h"

#include <ftw.h>
#include <stdlib.h>
#include <string.h>

#include "formats/megatron_ids.h"
#include "formats/npy.h"
#include "formats/safetensors.h"
#include "models/batch.h"
#include "report/plan_file/plan_file.h"
#include "runtime/checkpoint/state.h"
#include "runtime/data/corpus_form.h"
#include "runtime/data/documents.h"
#include "runtime/tokenizer/bpe/bpe.h"
#include "runtime/tokenizer/tokenizer_json.h"
#include "sbp/diagnose.h"
#include "sbp/saved.h"
#include "sbp/solve.h"

enum { MOST_PLANNED_OPS = 24, MOST_PLANNED_DEVICES = 8, PLANNED_ONE_IN = 3, MOST_WORDS = 8 };

typedef struct {
    const char *path; /* of a file that holds `bytes` */
    sbp_bytes bytes;  /* a NUL follows them */
    sbp_arena *arena;
    FILE *sink;
} input;

static void free_config(void *config)
{
    sbp_config_free(config);
}

static void free_plan(void *plan)
{
    sbp_plan_free(plan);
}

static void free_findings(void *findings)
{
    sbp_findings_free(findings);
}

static void free_saved(void *plan)
{
    sbp_saved_plan_free(plan);
}

static void free_problem(void *problem)
{
    sbp_problem_free(problem);
}

static sbp_status open_config(sbp_config **out, const input *in, const char *path, sbp_error *err)
{
    SBP_TRY(sbp_config_create(out, path, err));
    sbp_arena_defer(in->arena, free_config, *out);
    return SBP_OK;
}

static sbp_status write_plan(const input *in, const sbp_plan *plan, sbp_error *err)
{
    SBP_TRY(sbp_plan_write(in->sink, plan, SBP_FORMAT_TEXT, err));
    return sbp_plan_write(in->sink, plan, SBP_FORMAT_JSON, err);
}

/* A search of any size would be right, and would take the fuzzer's time. */
static sbp_status use_config(const input *in, const sbp_config *config, sbp_error *err)
{
    sbp_plan *plan = NULL;
    sbp_status inspected = sbp_inspect_write(
        in->sink, config, SBP_INSPECT_NAMES | SBP_INSPECT_FUSION, SBP_FORMAT_TEXT, err);
    if (in->bytes.size % PLANNED_ONE_IN)
        return inspected;
    sbp_request request;
    sbp_warnings warnings = sbp_warnings_in(in->arena);
    SBP_TRY(sbp_resolve_request(&request, &warnings, in->arena, &(sbp_plan_input){.config = config},
                                err));
    if (request.graph->ops.count > MOST_PLANNED_OPS ||
        sbp_cluster_devices(&request.cluster) > MOST_PLANNED_DEVICES)
        return inspected;
    SBP_TRY(sbp_plan_create(&plan, config, NULL, err));
    sbp_arena_defer(in->arena, free_plan, plan);
    return write_plan(in, plan, err);
}

static sbp_status read_config(const input *in, sbp_error *err)
{
    sbp_config *config = NULL;
    SBP_TRY(open_config(&config, in, in->path, err));
    return use_config(in, config, err);
}

static sbp_status open_on_two_gpus(sbp_config **out, const input *in, const char *path,
                                   sbp_error *err)
{
    SBP_TRY(open_config(out, in, path, err));
    SBP_TRY(sbp_config_set(*out, "cluster.device", "h100", err));
    return sbp_config_set(*out, "parallel.mesh", "2", err);
}

static sbp_status read_model(const input *in, sbp_error *err)
{
    sbp_config *config = NULL;
    SBP_TRY(open_on_two_gpus(&config, in, in->path, err));
    return use_config(in, config, err);
}

static sbp_status read_cluster(const input *in, sbp_error *err)
{
    sbp_config *config = NULL;
    SBP_TRY(open_config(&config, in, SBP_SOURCE_DIR "/tests/fuzz/model.yaml", err));
    SBP_TRY(sbp_config_set(config, "cluster.from", in->path, err));
    return use_config(in, config, err);
}

static sbp_status read_log(const input *in, sbp_error *err)
{
    sbp_findings *findings = NULL;
    SBP_TRY(sbp_diagnose_log(&findings, in->path, NULL, err));
    sbp_arena_defer(in->arena, free_findings, findings);
    SBP_TRY(sbp_findings_write(in->sink, findings, SBP_FORMAT_TEXT, err));
    return sbp_findings_write(in->sink, findings, SBP_FORMAT_JSON, err);
}

static sbp_status read_saved_plan(const input *in, sbp_error *err)
{
    static const char *const frameworks[] = {"torch", "jax", "oneflow", "megatron",
                                             "megatron-nearest"};
    sbp_saved_plan *plans[2] = {NULL};
    for (int i = 0; i < 2; i++) {
        SBP_TRY(sbp_saved_plan_create(
            &plans[i], i ? SBP_SOURCE_DIR "/tests/data/stored/graph-plan-1.json" : in->path, NULL,
            err));
        sbp_arena_defer(in->arena, free_saved, plans[i]);
    }
    sbp_format format = in->bytes.size % 2 ? SBP_FORMAT_JSON : SBP_FORMAT_TEXT;
    SBP_TRY(sbp_saved_plan_diff(in->sink, plans[0], plans[1], format, err));
    for (int f = 0; f < SBP_COUNT(frameworks); f++)
        SBP_TRY(sbp_saved_plan_export(in->sink, in->sink, plans[0], frameworks[f], format, err));
    return SBP_OK;
}

static sbp_status read_plan_to_run(const input *in, sbp_error *err)
{
    sbp_config *config = NULL;
    sbp_plan *plan = NULL;
    SBP_TRY(open_config(&config, in, SBP_SOURCE_DIR "/tests/fuzz/model.yaml", err));
    SBP_TRY(sbp_config_set(config, "cluster.device", "h100", err));
    SBP_TRY(sbp_plan_read(&plan, sbp_arena_child(in->arena),
                          (sbp_plan_input){.config = config, .plan_file = in->path}, in->bytes,
                          err));
    return write_plan(in, plan, err);
}

static sbp_status read_problem(const input *in, sbp_error *err)
{
    sbp_problem *problem = NULL;
    sbp_answer *answer = NULL;
    SBP_TRY(sbp_problem_read(&problem, in->path, err));
    sbp_arena_defer(in->arena, free_problem, problem);
    SBP_TRY(sbp_problem_solve(
        &answer, problem, &(sbp_solve_options){.version = 1, .work = 200000, .threads = 1}, err));
    sbp_status status = sbp_answer_write(in->sink, answer, SBP_FORMAT_JSON, err);
    sbp_answer_free(answer);
    return status;
}

static void read_ends(const input *in, const sbp_safetensors *file)
{
    for (int t = 0; t < file->tensors.count; t++) {
        const sbp_stored *tensor = &file->tensors.at[t];
        if (sbp_stored_check(tensor, NULL) == SBP_OK)
            fprintf(in->sink, "%g %g", sbp_stored_value(tensor, 0),
                    sbp_stored_value(tensor, sbp_shape_elements(&tensor->shape) - 1));
    }
}

static sbp_status read_tensors(const input *in, sbp_error *err)
{
    sbp_safetensors file;
    sbp_config *config = NULL;
    sbp_model model;
    sbp_batch batch;
    SBP_TRY(sbp_safetensors_open(&file, in->arena, in->path, err));
    read_ends(in, &file);
    SBP_TRY(sbp_batch_measure(&(sbp_batch_spec){0}, in->arena, in->path, err));
    SBP_TRY(open_config(&config, in, SBP_SOURCE_DIR "/tests/data/t5-golden/uneven", err));
    sbp_warnings warnings = sbp_warnings_in(in->arena);
    SBP_TRY(sbp_resolve_trained(&model, &warnings, config, err));
    return sbp_batch_read(&batch, in->arena, in->path, &model, err);
}

static sbp_status read_index(const input *in, sbp_error *err)
{
    static const char header[] = "\x35\0\0\0\0\0\0\0"
                                 "{\"w\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[0,1]}} ";
    sbp_safetensors file;
    FILE *part = fopen(sbp_path_beside(in->arena, in->path, "part.safetensors"), "wb");
    if (!part || fwrite(header, 1, sizeof header - 1, part) == 0 || fclose(part) != 0)
        abort();
    SBP_TRY(sbp_safetensors_open_model(&file, in->arena, in->path, err));
    read_ends(in, &file);
    return SBP_OK;
}

static sbp_status read_ids(const input *in, sbp_error *err)
{
    sbp_npy npy;
    SBP_TRY(sbp_npy_parse(&npy, in->bytes, err));
    for (int64_t i = 0; i < npy.count; i++)
        fputc((unsigned char)sbp_npy_at(&npy, in->bytes, i), in->sink);
    return SBP_OK;
}

static sbp_status read_megatron_index(const input *in, sbp_error *err)
{
    static const char ids[16] = {0};
    sbp_npy npy;
    SBP_TRY(sbp_megatron_ids_parse(&npy, in->bytes, sizeof ids, err));
    for (int64_t i = 0; i < npy.count; i++)
        fputc((unsigned char)sbp_npy_at(&npy, (sbp_bytes){ids, sizeof ids}, i), in->sink);
    return SBP_OK;
}

static sbp_status read_documents(const input *in, const char *name, sbp_fields fields,
                                 sbp_error *err)
{
    sbp_text_file file = {.path = name};
    sbp_corpus_form form = SBP_FORM_AUTO;
    SBP_TRY(sbp_corpus_check_text(in->bytes, name, err));
    SBP_TRY(sbp_documents_clean(&file.bytes, in->arena, in->bytes, name, 256, err));
    if (!file.bytes.data)
        file.bytes = in->bytes;
    SBP_TRY(sbp_corpus_find_form(&form, file.bytes, name, fields.count > 1, err));
    file.has_records = form == SBP_FORM_JSON_LINES;
    const size_t edges[] = {0, sbp_documents_boundary(&file, file.bytes.size / 2), file.bytes.size};
    for (int part = 0; part < 2; part++) {
        sbp_documents documents;
        SBP_TRY(sbp_documents_read(&documents, in->arena, &file, &fields, edges[part],
                                   edges[part + 1], err));
        for (int d = 0; d < documents.texts.count; d++)
            fwrite(documents.texts.at[d].data, 1, documents.texts.at[d].size, in->sink);
        for (int b = 0; b < documents.bad_lines.count && b < 4; b++)
            fputs(sbp_documents_where(in->arena, &file, documents.bad_lines.at[b].offset),
                  in->sink);
    }
    return SBP_OK;
}

static sbp_status read_corpus(const input *in, sbp_error *err)
{
    const sbp_fields text = {.count = 1, .name = {"text"}, .refuses_targets = true};
    SBP_TRY(read_documents(in, "corpus.txt", text, err));
    SBP_TRY(read_documents(in, "corpus.jsonl", text, err));
    return read_documents(in, "pairs.jsonl", (sbp_fields){.count = 2, .name = {"text", "a.b"}},
                          err);
}

static sbp_status read_tokenizer(const input *in, sbp_error *err)
{
    const sbp_value *root = NULL;
    sbp_added_tokens added = {0};
    sbp_bytes model;
    SBP_TRY(sbp_json_parse(&root, in->arena, in->bytes, in->path, err));
    SBP_TRY(sbp_tokenizer_json_read(&model, &added, in->arena, root, err));
    fwrite(model.data, 1, model.size, in->sink);
    return sbp_added_tokens_read(&added, in->arena, root, sbp_value_get(root, "listed"), err);
}

#ifdef SBP_WITH_BPE
/* The input stands for the tokenizer's config too, and a part of it is the text. */
static sbp_status read_bpe(const input *in, sbp_error *err)
{
    enum { VOCABULARY = 64, MOST_TEXT_BYTES = 512 };
    const sbp_bytes file[SBP_FILES] = {
        [SBP_FILE_TOKENIZER] = in->bytes, [SBP_FILE_TOKENIZER_CONFIG] = in->bytes};
    const sbp_bpe_spec spec = {
        .file = file, .name = in->path, .model_type = "llama", .vocabulary = VOCABULARY};
    const char *awkward = " ab  <s> e\u0301 12,\u5f20\r\n";
    sbp_bytes own = {in->bytes.data, in->bytes.size % MOST_TEXT_BYTES};
    sbp_bpe_tokenizer bpe;
    sbp_ids ids = {0};
    SBP_TRY(sbp_bpe_load(&bpe, in->arena, &spec, err));
    SBP_TRY(
        sbp_bpe_append(&ids, NULL, in->arena, &bpe, (sbp_bytes){awkward, strlen(awkward)}, err));
    for (int32_t id = 0; id < VOCABULARY; id++)
        sbp_bpe_decode(in->arena, &bpe, id);
    return sbp_bpe_append(&ids, &(sbp_unknown_count){0}, in->arena, &bpe, own, err);
}
#endif

static sbp_status read_state(const input *in, sbp_error *err)
{
    sbp_training_state state;
    SBP_TRY(sbp_training_state_read(&state, in->arena, in->path, err));
    sbp_bytes text;
    SBP_TRY(sbp_training_state_text(&text, in->arena, &state, err));
    fputs(text.data, in->sink);
    return SBP_OK;
}

/* A line each: a mesh, two layouts, a type, an op, and the shapes of its inputs. */
static sbp_status read_flags(const input *in, sbp_error *err)
{
    const char *word[MOST_WORDS];
    sbp_placement placement = {0};
    sbp_layout layout[2];
    sbp_shape shape[MOST_WORDS] = {0};
    sbp_dtype dtype;
    sbp_route *route = NULL;
    int shapes = 0;
    char *rest = sbp_print(in->arena, "%s", in->bytes.data);
    for (int w = 0; w < MOST_WORDS; w++)
        word[w] = rest ? strsep(&rest, "\n") : "";
    SBP_TRY(sbp_mesh_parse(&placement.mesh, word[0], err));
    SBP_TRY(sbp_layout_parse(&layout[0], word[1], err));
    SBP_TRY(sbp_layout_parse(&layout[1], word[2], err));
    SBP_TRY(sbp_dtype_parse(&dtype, word[3], err));
    for (; 5 + shapes < MOST_WORDS && *word[5 + shapes]; shapes++)
        SBP_TRY(sbp_shape_parse(&shape[shapes], word[5 + shapes], err));
    if (placement.mesh.axes > 3 || sbp_mesh_devices(&placement.mesh) > 64)
        return SBP_OK;
    SBP_TRY(sbp_signatures_write(in->sink, word[4], shape, shapes, NULL, &placement.mesh,
                                 SBP_FORMAT_TEXT, err));
    SBP_TRY(sbp_route_create(&route, NULL, &shape[0], dtype, &placement, &layout[0], NULL,
                             &layout[1], err));
    sbp_status status = sbp_route_write(in->sink, route, NULL, SBP_FORMAT_TEXT, err);
    sbp_route_free(route);
    return status;
}

typedef struct {
    const char *name, *file;
    sbp_status (*read)(const input *, sbp_error *);
} reader;

static const reader readers[] = {
    {.name = "config", .file = "config.yaml", .read = read_config},
    {.name = "graph", .file = "graph.yaml", .read = read_model},
    {.name = "cluster", .file = "cluster.yaml", .read = read_cluster},
    {.name = "huggingface", .file = "config.json", .read = read_model},
    {.name = "onnx", .file = "model.onnx", .read = read_model},
    {.name = "graphdef", .file = "model.pbtxt", .read = read_model},
    {.name = "openvino", .file = "model.xml", .read = read_model},
    {.name = "module", .file = "model.sbp-module", .read = read_model},
    {.name = "log", .file = "run.log", .read = read_log},
    {.name = "saved_plan", .file = "plan.json", .read = read_saved_plan},
    {.name = "plan", .file = "plan.json", .read = read_plan_to_run},
    {.name = "problem", .file = "problem.json", .read = read_problem},
    {.name = "safetensors", .file = "batch.safetensors", .read = read_tensors},
    {.name = "index", .file = "model.safetensors.index.json", .read = read_index},
    {.name = "npy", .file = "ids.npy", .read = read_ids},
    {.name = "idx", .file = "ids.idx", .read = read_megatron_index},
    {.name = "corpus", .file = "corpus", .read = read_corpus},
    {.name = "tokenizer", .file = "tokenizer.json", .read = read_tokenizer},
#ifdef SBP_WITH_BPE
    {.name = "bpe", .file = "tokenizer.json", .read = read_bpe},
#endif
    {.name = "state", .file = "training.json", .read = read_state},
    {.name = "flags", .file = "flags", .read = read_flags},
};

static const reader *chosen;
static char folder[4096];
static FILE *sink;

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about;
    (void)kind;
    (void)place;
    return remove(path);
}

static void remove_folder(void)
{
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static void start(void)
{
    const char *name = getenv("SBP_FUZZ_READER");
    const char *scratch = getenv("TMPDIR");
    for (int r = 0; r < SBP_COUNT(readers); r++)
        if (name && strcmp(name, readers[r].name) == 0)
            chosen = &readers[r];
    if (!chosen) {
        fputs("set SBP_FUZZ_READER to one of the readers in tests/fuzz/readers.c\n", stderr);
        exit(2);
    }
    snprintf(folder, sizeof folder, "%s/sbp-fuzz-XXXXXX", scratch ? scratch : "/tmp");
    sink = fopen("/dev/null", "w");
    if (!mkdtemp(folder) || !sink || !freopen("/dev/null", "r", stdin))
        abort();
    atexit(remove_folder);
}

static sbp_status run(sbp_arena *arena, const uint8_t *data, size_t size, sbp_error *err)
{
    char *copy = memcpy(sbp_alloc(arena, size + 1, 1), data, size);
    const input in = {.path = sbp_print(arena, "%s/%s", folder, chosen->file),
                      .bytes = {copy, size},
                      .arena = arena,
                      .sink = sink};
    remove(in.path); /* writing over a file makes some filesystems flush it */
    FILE *file = fopen(in.path, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file) != 0)
        abort();
    return chosen->read(&in, err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!chosen)
        start();
    sbp_error err = {SBP_OK, ""};
    sbp_arena *arena = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, arena, &err, run(arena, data, size, &err));
    sbp_arena_free(arena);
    if (getenv("SBP_FUZZ_VERBOSE"))
        fprintf(stderr, "%s\n", status == SBP_OK ? "read" : err.message);
    if (status != SBP_OK && (status == SBP_ERR_NOMEM || err.status != status || !*err.message))
        abort();
    return 0;
}
