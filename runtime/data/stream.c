#include "runtime/data/stream.h"

#include <inttypes.h>

#include "libsbp/base/random.h"

enum { GROUP_LENGTH = 1 << 21 };

/* A permutation of [0, count) without a table: a Feistel network over the next power of four,
 * repeated until it lands inside. */
static int64_t shuffled(uint64_t key, int64_t index, int64_t count)
{
    int half = 1;
    while ((count - 1) >> 2 * half)
        half++;
    uint64_t mask = ((uint64_t)1 << half) - 1;
    uint64_t value = (uint64_t)index;
    do {
        for (uint64_t round = 0; round < 6; round++)
            value = (value & mask) << half |
                    ((value >> half ^ sbp_random(key + round, value & mask)) & mask);
    } while (value >= (uint64_t)count);
    return (int64_t)value;
}

int64_t sbp_shuffle_groups(const sbp_shuffle *s)
{
    return sbp_max(1, s->corpus->length[s->part] / GROUP_LENGTH);
}

static uint64_t epoch_key(const sbp_shuffle *s)
{
    return sbp_random_key(s->seed, (uint64_t)s->at.epoch, "data");
}

static sbp_status load_group(sbp_shuffle *s, sbp_error *err)
{
    if (s->loaded && s->loaded_at.epoch == s->at.epoch && s->loaded_at.group == s->at.group)
        return SBP_OK;
    int64_t blocks = s->corpus->blocks[s->part];
    int64_t groups = sbp_shuffle_groups(s);
    sbp_arena_free(s->loaded);
    s->loaded = NULL;
    s->ids = (sbp_ids){0};
    s->loaded_at.epoch = -1;
    s->loaded = sbp_arena_child(s->arena);
    for (int64_t b = s->at.group; b < blocks; b += groups)
        SBP_TRY(sbp_corpus_read(&s->ids, s->loaded, s->corpus, s->part,
                                shuffled(epoch_key(s), b, blocks), err));
    SBP_TRY(sbp_corpus_check_skips(s->corpus, err));
    s->loaded_at = s->at;
    return SBP_OK;
}

sbp_status sbp_shuffle_check_place(bool *is_inside, sbp_shuffle *s, sbp_error *err)
{
    *is_inside = s->at.group < sbp_shuffle_groups(s);
    if (*is_inside)
        SBP_TRY(load_group(s, err));
    *is_inside = *is_inside && s->at.window <= s->ids.count / s->length;
    return SBP_OK;
}

/* A group's windows start at a random offset, so the ids that are left over differ by epoch. */
sbp_status sbp_shuffle_next(sbp_window *out, sbp_shuffle *s, sbp_error *err)
{
    for (int64_t empty = 0; empty <= 2 * sbp_shuffle_groups(s); empty++) {
        if (s->at.group >= sbp_shuffle_groups(s))
            s->at = (sbp_position){.epoch = s->at.epoch + 1};
        SBP_TRY(load_group(s, err));
        uint64_t key = sbp_random(epoch_key(s), (uint64_t)s->at.group);
        int64_t windows = s->ids.count / s->length;
        if (s->at.window < windows) {
            int64_t offset = (int64_t)(key % (uint64_t)(s->ids.count % s->length + 1));
            *out = (sbp_window){.ids = s->ids.at + offset +
                                       shuffled(key, s->at.window, windows) * s->length,
                                .key = sbp_random(~key, (uint64_t)s->at.window),
                                .epoch = s->at.epoch};
            s->at.window++;
            return SBP_OK;
        }
        s->at.group++;
        s->at.window = 0;
    }
    return SBP_BAD_INPUT(err,
                         "the %s data has %d tokens, and one sample takes %" PRId64
                         "; %s, or lower train.sequence_length",
                         s->part == SBP_HELD_OUT ? "held-out" : "training", s->ids.count, s->length,
                         s->part == SBP_HELD_OUT ? "raise data.validation" : "add text");
}
