#include "runtime/setup.h"

#include <assert.h>
#include <string.h>

#include "driver/config/config.h"
#include "libsbp/base/random.h"
#include "runtime/checkpoint/state.h"

/* Fixed, so that two versions of sbp can find that they differ. */
enum { MOST_FACTS = 1024, MOST_FLAGS = 16 };
static_assert(SBP_KEY_COUNT + MOST_FLAGS <= MOST_FACTS, "each key is a fact");

typedef struct {
    int count;
    const char *name[MOST_FACTS];
    uint64_t digest[MOST_FACTS];
} facts;

static void add(facts *f, const char *name, uint64_t digest)
{
    assert(f->count < MOST_FACTS);
    f->name[f->count] = name;
    f->digest[f->count++] = digest;
}

static void add_text(facts *f, const char *name, const char *text)
{
    add(f, name, text ? sbp_random_key(0, 0, text) : 0);
}

static sbp_status gather(facts *f, sbp_arena *scratch, const sbp_config *config,
                         const sbp_trainer_options *options)
{
    add_text(f, "version of sbp", SBP_VERSION);
    add_text(f, "--plan", options->plan_path);
    add_text(f, "--save", options->save_folder);
    add_text(f, "--resume", options->resume_folder);
    add(f, "--stop-after", (uint64_t)options->stop_after);
    add(f, "command", (uint64_t)options->evaluates);
    add(f, "graph", options->graph ? (uint64_t)options->graph->tensors.count : 0);
    add(f, "--trace", (uint64_t)options->traced_steps);
    for (const sbp_key *key = sbp_keys; key < sbp_keys + SBP_KEY_COUNT; key++)
        add(f, key->name, sbp_config_digest(scratch, config, key));
    return SBP_OK;
}

sbp_status sbp_ranks_compare(sbp_comm *comm, const sbp_config *config,
                             const sbp_trainer_options *options, sbp_error *err)
{
    facts own = {0};
    uint64_t first[MOST_FACTS];
    sbp_arena *scratch = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, scratch, err, gather(&own, scratch, config, options));
    sbp_arena_free(scratch);
    SBP_TRY(sbp_comm_agree(comm, status, err));
    memcpy(first, own.digest, sizeof first);
    SBP_TRY(sbp_comm_broadcast(comm, first, sizeof first, err));
    for (int i = 0; i < own.count && status == SBP_OK; i++)
        if (own.digest[i] != first[i])
            status = SBP_BAD_INPUT(
                err, "its %s differs from rank 0's; start all ranks with the same config and flags",
                own.name[i]);
    return sbp_comm_agree(comm, status, err);
}

sbp_status sbp_batch_compare(sbp_comm *comm, const sbp_batch *batch, sbp_error *err)
{
    int64_t own = sbp_crc_of(sbp_batch_bytes(batch));
    int64_t first = own;
    SBP_TRY(sbp_comm_broadcast(comm, &first, sizeof first, err));
    sbp_status status = SBP_OK;
    if (own != first)
        status = SBP_BAD_INPUT(
            err, "its data.batch differs from rank 0's; copy the same file to every machine");
    return sbp_comm_agree(comm, status, err);
}

sbp_status sbp_plan_compare_copy(sbp_arena *scratch, const char *path, sbp_bytes first_ranks,
                                 sbp_error *err)
{
    sbp_bytes own;
    if (sbp_file_map(&own, scratch, path, NULL) != SBP_OK)
        return SBP_OK;
    if (own.size == first_ranks.size && memcmp(own.data, first_ranks.data, own.size) == 0)
        return SBP_OK;
    return SBP_BAD_INPUT(err, "its %s differs from rank 0's; copy the same plan to every machine",
                         path);
}
