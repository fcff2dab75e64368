/* Whether a checkpoint is whole. */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/checkpoint/checkpoint.h"

static sbp_status check_crc(const sbp_checkpoint *c, sbp_checkpoint_file file, sbp_bytes bytes,
                            sbp_error *err)
{
    if (!c->state.has_checksums || (bytes.data && sbp_crc_of(bytes) == c->state.crc[file]))
        return SBP_OK;
    return SBP_BAD_INPUT(err, "%s/%s is %s", c->path, sbp_file_names[file],
                         bytes.data ? "damaged, or was edited: it does not match its checksum"
                                    : "missing");
}

static const sbp_stored *find(const sbp_checkpoint *c, const char *name)
{
    const sbp_stored *stored = NULL;
    for (sbp_checkpoint_file f = 0; f < SBP_FILES && !stored; f++)
        stored = sbp_safetensors_find(&c->tensors[f], name);
    return stored;
}

static sbp_status check_tensors_are_there(const sbp_checkpoint *c, sbp_error *err)
{
    for (const sbp_tensor_checksum *t = c->state.tensors.at; t < SBP_END(c->state.tensors); t++) {
        const sbp_stored *stored = find(c, t->name);
        if (!stored || strcmp(stored->type_name, "F32") != 0 || !stored->size_bytes)
            return SBP_BAD_INPUT(err, "%s is damaged: it has no %s in fp32", c->path, t->name);
    }
    return SBP_OK;
}

sbp_status sbp_checkpoint_open(sbp_checkpoint *out, sbp_arena *arena, const char *path,
                               sbp_error *err)
{
    *out = (sbp_checkpoint){.path = path};
    SBP_TRY(sbp_training_state_read(&out->state, arena,
                                    sbp_folder_file(arena, path, SBP_FILE_STATE), err));
    for (sbp_checkpoint_file f = 0; f < SBP_FILE_MOMENTS; f++) {
        sbp_bytes text = {0};
        if (sbp_file_has_tensors(f) || !(out->state.files >> f & 1))
            continue;
        SBP_TRY(sbp_folder_read(&text, arena, path, f, SBP_FILE_STATE, err));
        SBP_TRY(check_crc(out, f, text, err));
        out->tokenizer.file[f] = text;
        if (text.data && (f == SBP_FILE_PIECES || f == SBP_FILE_TOKENIZER))
            out->tokenizer.name = sbp_folder_file(arena, path, f);
    }
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        if (sbp_file_has_tensors(f) && out->state.files >> f & 1)
            SBP_TRY(sbp_safetensors_open(&out->tensors[f], arena, sbp_folder_file(arena, path, f),
                                         err));
    return check_tensors_are_there(out, err);
}

sbp_status sbp_checkpoint_verify_headers(const sbp_checkpoint *checkpoint, sbp_error *err)
{
    for (sbp_checkpoint_file f = 0; f < SBP_FILES; f++)
        if (checkpoint->tensors[f].path)
            SBP_TRY(check_crc(checkpoint, f, checkpoint->tensors[f].header, err));
    return SBP_OK;
}

/* The search for a whole checkpoint. */
typedef struct {
    sbp_comm *comm;
    sbp_arena *arena;
    const char *damaged;
    const char *folder; /* that it lies in */
    sbp_steps steps;
    int next;
    int64_t step; /* that is tried; -1 once there is none */
    bool has_checksums;
} checkpoint_search;

static sbp_status list_steps(checkpoint_search *s)
{
    char real[PATH_MAX];
    s->folder = sbp_path_beside(s->arena, s->damaged, "");
    s->steps = sbp_folder_steps(s->arena, s->folder);
    if (!s->steps.count && realpath(s->damaged, real)) { /* as for "run/latest/" or "." */
        s->folder = sbp_path_beside(s->arena, real, "");
        s->steps = sbp_folder_steps(s->arena, s->folder);
    }
    return SBP_OK;
}

/* The ranks share out its tensors. */
static sbp_status try_step(checkpoint_search *s, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_child(s->arena);
    const char *path = sbp_folder_step(scratch, s->folder, s->step);
    sbp_checkpoint c;
    if (sbp_path_is_same(path, s->damaged))
        return SBP_ERR_INPUT;
    SBP_TRY(sbp_checkpoint_open(&c, scratch, path, err));
    SBP_TRY(sbp_checkpoint_verify_headers(&c, err));
    bool is_whole = c.state.step == s->step;
    for (int t = s->comm->rank; is_whole && t < c.state.tensors.count; t += s->comm->ranks)
        is_whole = sbp_checksum_stored(find(&c, c.state.tensors.at[t].name), s->comm) ==
                   c.state.tensors.at[t].checksum;
    s->has_checksums = c.state.has_checksums;
    sbp_arena_free(scratch);
    return is_whole ? SBP_OK : SBP_ERR_INPUT;
}

static sbp_status find_whole(checkpoint_search *s, sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, s->arena, err, list_steps(s));
    SBP_TRY(sbp_comm_agree(s->comm, status, err));
    do {
        s->step = s->next < s->steps.count ? s->steps.at[s->next++] : -1;
        SBP_TRY(sbp_comm_broadcast(s->comm, &s->step, sizeof s->step, err));
        if (s->step < 0)
            return SBP_OK;
        SBP_GUARD(status, s->arena, err, try_step(s, err));
        status = sbp_comm_agree(s->comm, status, err);
    } while (status == SBP_ERR_INPUT);
    return status;
}

sbp_status sbp_checkpoint_advise(sbp_comm *comm, sbp_arena *scratch, const char *damaged,
                                 sbp_error *err)
{
    checkpoint_search s = {.comm = comm, .arena = scratch, .damaged = damaged};
    sbp_error failure = {0};
    const sbp_error cause = *err;
    sbp_status status = find_whole(&s, &failure);
    if (status != SBP_OK)
        return SBP_FAIL(err, status, "%s; and %s", cause.message, failure.message);
    if (s.step < 0)
        return SBP_BAD_INPUT(err, "%s; there is no whole checkpoint beside it", cause.message);
    return SBP_BAD_INPUT(
        err,
        "%s; the newest %s is %sstep-%" PRId64 ". Move the later ones out of that folder and "
        "resume again, or resume from it and save in another",
        cause.message,
        s.has_checksums ? "whole checkpoint" : "checkpoint that opens, without checksums,",
        s.folder, s.step);
}
