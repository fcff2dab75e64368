#include "runtime/data/corpus.h"

#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#include "driver/config/config.h"
#include "formats/npy.h"
#include "runtime/data/corpus_form.h"

enum { BLOCK = 1 << 16 }; /* bytes of text, or ids */
enum { TRIED_BLOCKS = 16 };

typedef struct sbp_corpus_file {
    sbp_text_file text; /* if it has bytes, they are read in place of the file's */
    size_t size_bytes;
    sbp_npy npy;
    int64_t edge[SBP_PARTS + 1]; /* where the parts start and end */
    int64_t first_block[SBP_PARTS];
} file;

static void mix(int64_t *crc, const char *data, size_t size)
{
    *crc = (int64_t)crc32_z((uLong)*crc, (const Bytef *)data, size);
}

/* All of a corpus's first files, and samples of the others. */
static void add_content(sbp_corpus *corpus, sbp_bytes bytes)
{
    enum { WHOLE_BYTES = 128 << 20, SAMPLES = 4, SAMPLE_BYTES = 4096, END_BYTES = 128 };
    size_t end = bytes.size < END_BYTES ? bytes.size : END_BYTES;
    mix(&corpus->content.heads, bytes.data, end);
    mix(&corpus->content.tails, bytes.data + bytes.size - end, end);
    if (corpus->size_bytes <= WHOLE_BYTES || bytes.size <= SAMPLE_BYTES)
        mix(&corpus->content.all, bytes.data, bytes.size);
    else
        for (size_t i = 0; i < SAMPLES; i++)
            mix(&corpus->content.all, bytes.data + (bytes.size - SAMPLE_BYTES) / (SAMPLES - 1) * i,
                SAMPLE_BYTES);
}

/* Leaves in `mapped` the text that is to be read. */
static sbp_status open_text(file *f, sbp_text_file *mapped, sbp_corpus *corpus, sbp_arena *arena,
                            sbp_corpus_form form, sbp_error *err)
{
    SBP_TRY(sbp_corpus_check_text(mapped->bytes, mapped->path, err));
    SBP_TRY(sbp_documents_clean(&f->text.bytes, arena, mapped->bytes, mapped->path,
                                SBP_MOST_FILE_BYTES - corpus->cleaned_bytes, err));
    if (f->text.bytes.data) {
        corpus->cleaned_bytes += mapped->bytes.size;
        mapped->bytes = f->text.bytes;
    }
    SBP_TRY(sbp_corpus_find_form(&form, mapped->bytes, mapped->path, err));
    f->text.has_records = mapped->has_records = form == SBP_FORM_JSON_LINES;
    return sbp_documents_check_lengths(mapped, arena, err);
}

static sbp_status add_file(sbp_corpus *corpus, sbp_arena *arena, const sbp_config *config,
                           const char *path, sbp_error *err)
{
    struct stat about;
    if (stat(path, &about) == 0 && S_ISREG(about.st_mode) && about.st_size == 0)
        return SBP_OK;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_text_file mapped = {.path = sbp_print(arena, "%s", path)};
    SBP_TRY(sbp_file_map(&mapped.bytes, scratch, path, err));
    file f = {.text.path = mapped.path, .size_bytes = mapped.bytes.size};
    sbp_corpus_form form = (sbp_corpus_form)config->settings.text_format;
    SBP_TRY(corpus->is_text ? open_text(&f, &mapped, corpus, arena, form, err)
                            : sbp_error_at(path, sbp_npy_parse(&f.npy, mapped.bytes, err), err));
    corpus->size_bytes += (int64_t)f.size_bytes;
    add_content(corpus, mapped.bytes);
    if (mapped.has_records) /* as plain text, the same bytes are other data */
        mix(&corpus->content.all, "{", 1);
    int64_t own = f.edge[SBP_PARTS] = corpus->is_text ? (int64_t)mapped.bytes.size : f.npy.count;
    int64_t all = corpus->length[SBP_TRAINING] + corpus->length[SBP_HELD_OUT] + own;
    double held_out = config->settings.validation;
    int64_t owed = (int64_t)((double)all * held_out) - corpus->length[SBP_HELD_OUT];
    f.edge[SBP_HELD_OUT] = own - sbp_max(0, sbp_min(owed, own));
    for (int part = 0; part < SBP_PARTS && corpus->is_text; part++)
        f.edge[part] = (int64_t)sbp_documents_boundary(&mapped, (size_t)f.edge[part]);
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

static sbp_status add_path(sbp_corpus *corpus, sbp_arena *arena, const sbp_config *config,
                           const sbp_assignment *given, int index, sbp_error *err)
{
    const char *path = given->paths[index];
    if (sbp_path_is_folder(path))
        return SBP_BAD_INPUT(err, "%s is a folder; name its files, as in \"%s/**/*.txt\"", path,
                             path);
    sbp_paths files = sbp_assigned_files(arena, given, index);
    for (int i = 0; i < files.count; i++)
        SBP_TRY(add_file(corpus, arena, config, files.at[i], err));
    return files.count ? SBP_OK : SBP_BAD_INPUT(err, "no file matches %s", path);
}

/* Blocks from all over the corpus. */
static sbp_status try_blocks(sbp_corpus *corpus, sbp_arena *arena, const sbp_config *config,
                             sbp_error *err)
{
    const sbp_tokenizer *tokenizer = corpus->tokenizer;
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_ids ids = {0};
    int64_t tried = sbp_min(TRIED_BLOCKS, corpus->blocks[SBP_TRAINING]);
    sbp_unknown_count *count = SBP_NEW(arena, sbp_unknown_count, 1);
    corpus->unknown = corpus->is_text && !tokenizer->is_bytes ? count : NULL;
    for (int64_t i = 0; i < tried; i++)
        SBP_TRY(sbp_corpus_read(&ids, scratch, corpus, SBP_TRAINING,
                                i * corpus->blocks[SBP_TRAINING] / tried, err));
    corpus->unknown = NULL;
    sbp_arena_free(scratch);
    SBP_TRY(sbp_corpus_check_skips(corpus, err));
    sbp_skips_restart(&corpus->skips);
    double of_ids = (double)count->unknown_ids / (double)sbp_max(1, count->ids);
    double of_letters = (double)count->lost_letters / (double)sbp_max(1, count->letters);
    double most = config->settings.max_unknown;
    if (of_ids > most || of_letters > most)
        return SBP_BAD_INPUT(err,
                             "%.0f%% of the text's tokens, with %.0f%% of its letters, are unknown "
                             "to %s, and data.max_unknown allows %g%%; "
                             "use a tokenizer that knows its script, or raise that key",
                             100 * of_ids, 100 * of_letters, tokenizer->files.name, 100 * most);
    return SBP_OK;
}

sbp_status sbp_corpus_open(sbp_corpus *out, sbp_arena *arena, const sbp_config *config,
                           const sbp_tokenizer *tokenizer, int64_t vocabulary, sbp_error *err)
{
    const sbp_assignment *text = config->given.text;
    const sbp_assignment *paths = text ? text : config->given.tokens;
    *out = (sbp_corpus){.tokenizer = tokenizer,
                        .vocabulary = vocabulary,
                        .is_text = text != NULL,
                        .skips = {.arena = arena, .most_share = config->settings.max_skipped}};
    for (int i = 0; i < paths->integer; i++)
        SBP_TRY_AT(paths->where, add_path(out, arena, config, paths, i, err), err);
    return try_blocks(out, arena, config, err);
}

sbp_status sbp_corpus_check_skips(sbp_corpus *corpus, sbp_error *err)
{
    return sbp_skips_check(&corpus->skips, corpus->length[SBP_TRAINING], err);
}

/* A block's edge inside a part moves on to a boundary, and never past the part's end. */
static size_t text_edge(const file *f, const sbp_text_file *text, sbp_part part, int64_t offset)
{
    if (offset == f->edge[part])
        return (size_t)offset;
    return (size_t)sbp_min(f->edge[part + 1],
                           (int64_t)sbp_documents_boundary(text, (size_t)offset));
}

static sbp_status read_text(sbp_ids *ids, sbp_arena *arena, sbp_corpus *corpus, const file *f,
                            const sbp_text_file *text, sbp_part part, int64_t start, int64_t stop,
                            sbp_error *err)
{
    if (text->has_records && start > f->edge[part] &&
        !memchr(text->bytes.data + start, '\n', (size_t)(stop - start)))
        return SBP_OK; /* it lies inside a record, which an earlier block has */
    sbp_arena *scratch = sbp_arena_child(arena);
    size_t first = text_edge(f, text, part, start);
    size_t last = text_edge(f, text, part, stop);
    const sbp_documents documents = sbp_documents_read(scratch, text, first, last);
    sbp_skips_add(&corpus->skips, text, &documents, last > first ? last - first : 0);
    for (int d = 0; d < documents.texts.count; d++) {
        int before = ids->count;
        SBP_TRY(sbp_tokenizer_encode(ids, arena, corpus->tokenizer, documents.texts.at[d], err));
        if (corpus->unknown && ids->count > before)
            sbp_pieces_count_unknown(corpus->unknown, &corpus->tokenizer->pieces,
                                     documents.texts.at[d], ids->at + before, ids->count - before);
        *SBP_PUSH(arena, *ids) = (int32_t)corpus->tokenizer->end_id;
    }
    sbp_arena_free(scratch);
    return SBP_OK;
}

static sbp_status read_ids(sbp_ids *ids, sbp_arena *arena, const sbp_corpus *corpus, const file *f,
                           sbp_bytes bytes, int64_t start, int64_t stop, sbp_error *err)
{
    for (int64_t i = start; i < stop; i++) {
        int64_t id = sbp_npy_at(&f->npy, bytes, i);
        if (id < 0 || id >= corpus->vocabulary)
            return SBP_BAD_INPUT(err,
                                 "%s: id number %" PRId64 " is %" PRId64 ", outside the model's "
                                 "vocabulary; use 0 to %" PRId64 ", or raise model.vocab_size",
                                 f->text.path, i, id, corpus->vocabulary - 1);
        *SBP_PUSH(arena, *ids) = (int32_t)id;
    }
    return SBP_OK;
}

sbp_status sbp_corpus_read(sbp_ids *ids, sbp_arena *arena, sbp_corpus *corpus, sbp_part part,
                           int64_t block, sbp_error *err)
{
    const file *f = corpus->files.at; /* becomes the last that starts in time */
    for (int left = corpus->files.count; left > 1; left -= left / 2)
        f += f[left / 2].first_block[part] <= block ? left / 2 : 0;
    int64_t start = f->edge[part] + (block - f->first_block[part]) * BLOCK;
    int64_t stop = sbp_min(start + BLOCK, f->edge[part + 1]);
    sbp_arena *scratch = sbp_arena_child(arena);
    sbp_text_file text = f->text;
    if (!f->text.bytes.data) {
        SBP_TRY(sbp_file_map(&text.bytes, scratch, text.path, err));
        if (text.bytes.size != f->size_bytes)
            return SBP_BAD_INPUT(err, "%s changed during the run", text.path);
    }
    SBP_TRY(corpus->is_text ? read_text(ids, arena, corpus, f, &text, part, start, stop, err)
                            : read_ids(ids, arena, corpus, f, text.bytes, start, stop, err));
    sbp_arena_free(scratch);
    return SBP_OK;
}
