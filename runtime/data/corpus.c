#include "runtime/data/corpus.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "formats/config_files.h"
#include "formats/documents.h"
#include "formats/npy.h"

enum { BLOCK = 1 << 16 }; /* bytes of text, or ids */

typedef struct sbp_corpus_file {
    const char *path;
    size_t size_bytes;
    sbp_bytes clean; /* if it has data, it is read in place of the file */
    sbp_npy npy;
    int64_t edge[SBP_PARTS + 1]; /* where the parts start and end */
    int64_t first_block[SBP_PARTS];
} file;

static sbp_status add_file(sbp_corpus *corpus, sbp_arena *arena, const char *path, double held_out,
                           sbp_error *err)
{
    struct stat about;
    if (stat(path, &about) == 0 && S_ISREG(about.st_mode) && about.st_size == 0)
        return SBP_OK;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_bytes bytes;
    SBP_TRY(sbp_file_map(&bytes, scratch, path, err));
    file f = {sbp_print(arena, "%s", path), .size_bytes = bytes.size};
    SBP_TRY(corpus->is_text ? sbp_documents_check(bytes, path, err)
                            : sbp_error_at(path, sbp_npy_parse(&f.npy, bytes, err), err));
    if (corpus->is_text)
        SBP_TRY(sbp_documents_clean(&f.clean, arena, bytes, path,
                                    SBP_MOST_FILE_BYTES - corpus->cleaned_bytes, err));
    corpus->cleaned_bytes += f.clean.data ? bytes.size : 0;
    bytes = f.clean.data ? f.clean : bytes;
    int64_t own = f.edge[SBP_PARTS] = corpus->is_text ? (int64_t)bytes.size : f.npy.count;
    int64_t all = corpus->length[SBP_TRAINING] + corpus->length[SBP_HELD_OUT] + own;
    int64_t owed = (int64_t)((double)all * held_out) - corpus->length[SBP_HELD_OUT];
    f.edge[SBP_HELD_OUT] = own - sbp_max(0, sbp_min(owed, own));
    for (int part = 0; part < SBP_PARTS && corpus->is_text; part++)
        f.edge[part] = (int64_t)sbp_documents_boundary(bytes, path, (size_t)f.edge[part]);
    sbp_arena_free(scratch);
    for (int part = 0; part < SBP_PARTS; part++) {
        int64_t length = f.edge[part + 1] - f.edge[part];
        f.first_block[part] = corpus->blocks[part];
        corpus->blocks[part] += (length + BLOCK - 1) / BLOCK;
        corpus->length[part] += length;
    }
    *SBP_PUSH(arena, corpus->files) = f;
    return SBP_OK;
}

static sbp_status add_path(sbp_corpus *corpus, sbp_arena *arena, const sbp_setting *setting,
                           int index, double held_out, sbp_error *err)
{
    const char *path = setting->paths[index];
    if (sbp_path_is_folder(path))
        return SBP_BAD_INPUT(err, "%s is a folder; name its files, as in \"%s/*.txt\"", path, path);
    sbp_paths files = sbp_setting_files(arena, setting, index);
    for (int i = 0; i < files.count; i++)
        SBP_TRY(add_file(corpus, arena, files.at[i], held_out, err));
    return files.count ? SBP_OK : SBP_BAD_INPUT(err, "no file matches %s", path);
}

sbp_status sbp_corpus_open(sbp_corpus *out, sbp_arena *arena, const sbp_config *config,
                           const sbp_tokenizer *tokenizer, int64_t vocabulary, sbp_error *err)
{
    const sbp_setting *text = sbp_config_get(config, "data.text");
    const sbp_setting *paths = text ? text : sbp_config_get(config, "data.tokens");
    double held_out = sbp_config_number(config, "data.validation", 0);
    *out = (sbp_corpus){tokenizer, vocabulary, .is_text = text != NULL};
    for (int i = 0; i < paths->integer; i++)
        SBP_TRY(sbp_error_at(paths->where, add_path(out, arena, paths, i, held_out, err), err));
    return SBP_OK;
}

/* A block's edge inside a part moves on to a boundary, and never past the part's end. */
static size_t text_edge(const file *f, sbp_bytes bytes, sbp_part part, int64_t offset)
{
    return (size_t)(offset == f->edge[part]
                        ? offset
                        : sbp_min(f->edge[part + 1],
                                  (int64_t)sbp_documents_boundary(bytes, f->path, (size_t)offset)));
}

static sbp_status read_ids(sbp_ids *ids, sbp_arena *arena, const sbp_corpus *corpus, const file *f,
                           sbp_bytes bytes, int64_t start, int64_t stop, sbp_error *err)
{
    for (int64_t i = start; i < stop; i++) {
        int64_t id = sbp_npy_at(&f->npy, bytes, i);
        if (id < 0 || id >= corpus->vocabulary)
            return SBP_BAD_INPUT(err,
                                 "%s: id number %" PRId64 " is %" PRId64
                                 ", outside the model's vocabulary; use 0 to %" PRId64
                                 ", or raise model.vocab_size",
                                 f->path, i, id, corpus->vocabulary - 1);
        *SBP_PUSH(arena, *ids) = (int32_t)id;
    }
    return SBP_OK;
}

sbp_status sbp_corpus_read(sbp_ids *ids, sbp_arena *arena, const sbp_corpus *corpus, sbp_part part,
                           int64_t block, sbp_error *err)
{
    const file *f = corpus->files.at;
    for (int left = corpus->files.count; left > 1;
         left -= left / 2) /* the last that starts in time */
        f += f[left / 2].first_block[part] <= block ? left / 2 : 0;
    int64_t start = f->edge[part] + (block - f->first_block[part]) * BLOCK;
    int64_t stop = sbp_min(start + BLOCK, f->edge[part + 1]);
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_documents documents = {0};
    sbp_bytes bytes = f->clean;
    if (!f->clean.data)
        SBP_TRY(sbp_file_map(&bytes, scratch, f->path, err));
    if (!f->clean.data && bytes.size != f->size_bytes)
        return SBP_BAD_INPUT(err, "%s changed during the run", f->path);
    SBP_TRY(corpus->is_text ? sbp_documents_read(&documents, scratch, bytes, f->path,
                                                 text_edge(f, bytes, part, start),
                                                 text_edge(f, bytes, part, stop), err)
                            : read_ids(ids, arena, corpus, f, bytes, start, stop, err));
    for (int d = 0; d < documents.count; d++) {
        SBP_TRY(sbp_tokenizer_encode(ids, arena, corpus->tokenizer, documents.at[d], err));
        *SBP_PUSH(arena, *ids) = (int32_t)corpus->tokenizer->end_id;
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}
