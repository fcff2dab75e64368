#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "formats/safetensors.h"
#include "runtime/checkpoint/checkpoint.h"

typedef struct {
    sbp_lasting lasting;
    sbp_file_form form;
    int first_slot; /* it has one for each part */
} saved_tensor;

typedef struct {
    sbp_bytes header;
    int64_t size_bytes;
    SBP_LIST(saved_tensor) tensors;
    SBP_LIST(sbp_slot) slots;
    uint64_t *checksums; /* of what this rank wrote of each slot; then of all */
} tensor_file;

typedef struct {
    const sbp_trainer *trainer;
    sbp_arena *arena;
    const char *partial;
    tensor_file file[SBP_FILES]; /* most have no tensors */
    sbp_training_state state;
} saving;

static bool write_at(int fd, const void *data, size_t size, int64_t offset)
{
    for (size_t done = 0; done < size;) {
        ssize_t written =
            pwrite(fd, (const char *)data + done, size - done, offset + (int64_t)done);
        if (written < 0 && errno != EINTR)
            return false;
        done += written < 0 ? 0 : (size_t)written;
    }
    return true;
}

static sbp_status finish(int fd, bool written, const char *path, sbp_error *err)
{
    sbp_status status = written && fsync(fd) == 0 ? SBP_OK : sbp_folder_failure(path, err);
    return fd >= 0 && close(fd) != 0 && status == SBP_OK ? sbp_folder_failure(path, err) : status;
}

static sbp_status create(saving *s, sbp_checkpoint_file file, sbp_bytes start, int64_t size_bytes,
                         sbp_error *err)
{
    const char *path = sbp_folder_file(s->arena, s->partial, file);
    if (file != SBP_FILE_STATE) {
        s->state.files |= 1U << file;
        s->state.crc[file] = sbp_crc_of(start);
    }
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return finish(fd,
                  fd >= 0 && write_at(fd, start.data, start.size, 0) &&
                      ftruncate(fd, sbp_max(size_bytes, (int64_t)start.size)) == 0,
                  path, err);
}

static void add_tensor(tensor_file *file, sbp_arena *arena, const sbp_lasting *lasting,
                       const sbp_file_form *form)
{
    *SBP_PUSH(arena, file->tensors) =
        (saved_tensor){.lasting = *lasting, .form = *form, .first_slot = file->slots.count};
    for (const sbp_file_part *part = form->parts.at; part < SBP_END(form->parts); part++)
        *SBP_PUSH(arena, file->slots) = (sbp_slot){.name = part->name, .shape = part->shape};
}

static sbp_checkpoint_file file_of(const sbp_trainer *trainer, const sbp_tensor *weight)
{
    return sbp_model_adds(trainer->plan->request.model, weight) ? SBP_FILE_ADAPTERS
                                                                : SBP_FILE_WEIGHTS;
}

static bool is_saved(const sbp_trainer *trainer, const sbp_tensor *tensor)
{
    return sbp_is_weight(tensor) && sbp_has(trainer->tensor_files, (int)file_of(trainer, tensor));
}

static void lay_out(saving *s)
{
    const sbp_executor *e = &s->trainer->executor;
    for (int t = 0; t < e->graph->tensors.count; t++) {
        const sbp_tensor *tensor = &e->graph->tensors.at[t];
        sbp_lasting moments[SBP_MOST_MOMENTS];
        if (!is_saved(s->trainer, tensor))
            continue;
        const sbp_lasting weights = sbp_lasting_weights(e, t, true);
        add_tensor(&s->file[file_of(s->trainer, tensor)], s->arena, &weights,
                   sbp_forms_of(s->arena, e->plan->request.model, e->graph, tensor).at);
        for (int m = 0, count = sbp_lasting_moments(moments, s->arena, e, t); m < count; m++) {
            const sbp_file_form form =
                sbp_form_as_it_is(s->arena, moments[m].name, &moments[m].shape);
            add_tensor(&s->file[SBP_FILE_MOMENTS], s->arena, &moments[m], &form);
        }
    }
    for (tensor_file *file = s->file; file < s->file + SBP_FILES; file++) {
        file->header =
            sbp_safetensors_header(&file->size_bytes, s->arena, file->slots.at, file->slots.count);
        file->checksums = SBP_NEW(s->arena, uint64_t, file->slots.count);
    }
}

/* Rank 0 makes the files, and leaves room for the tensors. */
static sbp_status begin(saving *s, sbp_error *err)
{
    const sbp_trainer *t = s->trainer;
    s->partial = sbp_folder_partial(s->arena, t->save_folder, t->steps_done);
    lay_out(s);
    if (t->executor.comm->rank != 0)
        return SBP_OK;
    SBP_TRY(sbp_folder_begin(s->arena, t->save_folder, t->steps_done, err));
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_STATE; f++)
        if (t->handed_on[f].data)
            SBP_TRY(create(s, f, t->handed_on[f], 0, err));
        else if (s->file[f].slots.count)
            SBP_TRY(create(s, f, s->file[f].header, s->file[f].size_bytes, err));
    return SBP_OK;
}

typedef struct {
    int fd;
    const sbp_slot *slots;
    uint64_t *checksums;
} open_tensor;

static bool write_run(void *context, float *values, sbp_file_run run)
{
    const open_tensor *to = context;
    to->checksums[run.part] += sbp_checksum_run(values, run.first, run.count);
    return write_at(to->fd, values, (size_t)run.count * sizeof *values,
                    to->slots[run.part].offset_bytes + run.first * (int64_t)sizeof *values);
}

static void close_if_open(void *fd)
{
    if (*(int *)fd >= 0)
        close(*(int *)fd);
}

/* A shard's replicas take turns by tensor, so that all ranks have work. */
static sbp_status write_file(saving *s, sbp_checkpoint_file f, sbp_error *err)
{
    const sbp_executor *e = &s->trainer->executor;
    const sbp_mesh *mesh = &e->plan->request.mesh;
    const tensor_file *file = &s->file[f];
    const char *path = sbp_folder_file(s->arena, s->partial, f);
    int *held = SBP_COPY(s->arena, &(int){-1}, 1); /* in case memory runs out */
    sbp_arena_defer(s->arena, close_if_open, held);
    int fd = *held = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT)
        return SBP_FAIL(err, SBP_ERR_IO,
                        "%s is not there; save on a filesystem that all ranks share", path);
    bool written = fd >= 0;
    for (int i = 0; i < file->tensors.count && written; i++) {
        const saved_tensor *own = &file->tensors.at[i];
        unsigned replicated = sbp_layout_axes(&own->lasting.layout, SBP_BROADCAST);
        open_tensor to = {.fd = fd,
                          .slots = file->slots.at + own->first_slot,
                          .checksums = file->checksums + own->first_slot};
        if (own->lasting.data && !own->lasting.is_copy &&
            sbp_group_index(mesh, replicated, e->index) == i % sbp_group_size(mesh, replicated))
            written = sbp_shard_visit(e, &own->lasting, &own->form, write_run, &to, s->arena);
    }
    *held = -1;
    return finish(fd, written, path, err);
}

static sbp_status write_tensors(saving *s, sbp_error *err)
{
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        if (s->file[f].slots.count)
            SBP_TRY(write_file(s, f, err));
    return sbp_comm_wait(s->trainer->executor.comm, err); /* a copy from a GPU may have failed */
}

static sbp_status add_up_checksums(saving *s, sbp_error *err)
{
    for (const tensor_file *file = s->file; file < s->file + SBP_COUNT(s->file); file++)
        if (file->slots.count)
            SBP_TRY(sbp_mpi_reduce(file->checksums, file->slots.count, MPI_UINT64_T, MPI_SUM,
                                   s->trainer->executor.comm->world, "adding up checksums", err));
    return SBP_OK;
}

/* The state goes last, so that nothing takes a part of a checkpoint for one. */
static sbp_status commit(saving *s, sbp_error *err)
{
    const sbp_trainer *t = s->trainer;
    if (t->executor.comm->rank != 0)
        return SBP_OK;
    sbp_bytes text;
    s->state.step = t->steps_done;
    s->state.examples = t->examples;
    s->state.tokens = t->tokens;
    s->state.base = t->base;
    sbp_feed_place(&s->state, s->arena, &t->feed, t->read_to);
    s->state.scale = t->scale;
    s->state.settings = t->settings;
    for (const tensor_file *file = s->file; file < s->file + SBP_COUNT(s->file); file++)
        for (int i = 0; i < file->slots.count; i++)
            *SBP_PUSH(s->arena, s->state.tensors) = (sbp_tensor_checksum){
                .name = file->slots.at[i].name, .checksum = file->checksums[i]};
    SBP_TRY(sbp_training_state_text(&text, s->arena, &s->state, err));
    SBP_TRY(create(s, SBP_FILE_STATE, text, 0, err));
    return sbp_folder_commit(s->arena, t->save_folder, t->steps_done, t->keep, err);
}

static sbp_status discard(saving *s, sbp_error *err)
{
    sbp_folder_discard(s->arena, s->partial);
    const char *last = sbp_folder_find(s->arena, s->trainer->save_folder);
    sbp_error cause = *err;
    if (last)
        sbp_error_set(err, cause.status, "%s; %s is whole, and a run can resume from it",
                      cause.message, last);
    return cause.status;
}

static sbp_status run_stage(saving *s, sbp_status (*stage)(saving *, sbp_error *), sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, s->arena, err, stage(s, err));
    return status;
}

int64_t sbp_checkpoint_bytes(int64_t *largest_bytes, const sbp_trainer *trainer)
{
    /* For headers, and whole disk blocks. */
    enum { BYTES_PER_TENSOR = 256, SMALL_FILES_BYTES = 32 << 10 };
    const sbp_graph *graph = trainer->plan->request.graph;
    const sbp_mesh alone = {1, {1}};
    const sbp_layout whole = sbp_layout_uniform(&alone, SBP_BROADCAST);
    int64_t weights_bytes = 0;
    int64_t moments_bytes = 0;
    for (const sbp_tensor *t = graph->tensors.at; t < SBP_END(graph->tensors); t++) {
        if (!is_saved(trainer, t))
            continue;
        int64_t elements = sbp_shape_elements(&t->shape);
        weights_bytes += BYTES_PER_TENSOR + elements * (int64_t)sizeof(float);
        for (int m = 0; m < SBP_MOST_MOMENTS && !t->is_frozen; m++) {
            if (trainer->plan->request.is_factored)
                elements = sbp_factor_elements(t, &alone, &whole, m);
            moments_bytes += BYTES_PER_TENSOR + elements * (int64_t)sizeof(float);
        }
    }
    int64_t all_bytes = weights_bytes + moments_bytes + SMALL_FILES_BYTES;
    *largest_bytes = sbp_max(weights_bytes, moments_bytes);
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_MOMENTS; f++) {
        int64_t size_bytes = (int64_t)trainer->handed_on[f].size;
        all_bytes += size_bytes;
        *largest_bytes = sbp_max(*largest_bytes, size_bytes);
    }
    return all_bytes;
}

sbp_status sbp_checkpoint_save(const sbp_trainer *trainer, sbp_error *err)
{
    static sbp_status (*const stages[])(saving *, sbp_error *) = {begin, write_tensors,
                                                                  add_up_checksums, commit};
    sbp_comm *comm = trainer->executor.comm;
    saving s = {.trainer = trainer, .arena = sbp_arena_create()};
    sbp_error cause = {0};
    sbp_status status = SBP_OK;
    for (int i = 0; i < SBP_COUNT(stages) && status == SBP_OK; i++)
        status = sbp_comm_agree(comm, run_stage(&s, stages[i], &cause), &cause);
    if (status != SBP_OK && comm->rank == 0 && s.partial)
        run_stage(&s, discard, &cause);
    sbp_arena_free(s.arena);
    if (status == SBP_OK)
        return SBP_OK;
    return SBP_FAIL(err, status, "step %" PRId64 " was not saved: %s", trainer->steps_done,
                    cause.message);
}
