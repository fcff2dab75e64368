/* A config is a list of assignments, of which the last for a key holds, and the typed settings that
 * follow from them (keys.def). Each value is checked when it is set, so reading one cannot fail.
 * What is wrong in another tool's file may yet be overridden, so it reads as unset, and
 * sbp_config_check_supported() reports it. */
#ifndef SBP_DRIVER_CONFIG_CONFIG_H
#define SBP_DRIVER_CONFIG_CONFIG_H

#include <stdatomic.h>

#include "driver/config/keys.h"
#include "libsbp/base/warnings.h"
#include "sbp/config.h"

typedef struct sbp_assignments {
    sbp_assignment *at;
    int count, capacity;
} sbp_assignments;

typedef struct {
#define KEY(...)
#define SETTING(type, member, ...) type member;
#include "driver/config/keys.def"
} sbp_settings;

/* An assignment for each key, or NULL. */
typedef union {
    struct {
#define KEY(member, ...) const sbp_assignment *member;
#define SETTING(type, ...) KEY(__VA_ARGS__)
#include "driver/config/keys.def"
    };
    const sbp_assignment *at[SBP_KEY_COUNT];
} sbp_by_key;

struct sbp_config {
    sbp_arena *arena;
    const char *name; /* for messages */
    sbp_assignments assignments;
    sbp_assignments own_plan; /* of a LiBai config: on top of the others, they give its own plan */
    sbp_words warnings;
    const char *departure; /* of our keys' model from another tool's; static, or NULL */
    sbp_paths files;       /* that were read for it, and that no assignment names */
    sbp_progress *progress;
    void *progress_context;
    atomic_bool *stop; /* which its copies share */

    /* sbp_config_settle() derives the rest. */
    sbp_settings settings;
    sbp_by_key given; /* what holds, from the config or else from a `from` file */
    sbp_by_key last;  /* the same, even if it is unset, faulty, or passed over by the model */
    const sbp_family *family; /* NULL for a graph, or if the model is missing */
    const char *model;        /* the keys that it lists, as in keys.h; NULL if it is missing */
};

void sbp_config_settle(sbp_config *config); /* after its assignments have changed */

/* A copy that can be changed. It shares the values, so the original must outlive it. */
sbp_config *sbp_config_copy(sbp_arena *arena, const sbp_config *config);

/* Sets the keys of one of its `runs`, but for `measured`. */
sbp_status sbp_config_add_run(sbp_config *config, const sbp_value *run, sbp_error *err);

/* The place of a key's assignment, or else the config's name. */
#define SBP_WHERE(config, key) ((config)->given.key ? (config)->given.key->where : (config)->name)

/* For a default that depends on other things: a family's size, or a preset's rate. */
#define SBP_GIVEN_OR(config, key, fallback)                                                        \
    ((config)->given.key ? (config)->settings.key : (fallback))
#define SBP_OVERRIDE(target, config, key)                                                          \
    if ((config)->given.key)                                                                       \
    (target) = (config)->settings.key

#define SBP_READS(config, key) sbp_key_suits(SBP_KEY(key), (config)->model)

/* NULL unless the user wrote it for sbp, in the config itself or as a flag. */
static inline const sbp_assignment *sbp_if_own(const sbp_assignment *given)
{
    return given && !given->is_foreign && !given->is_imported ? given : NULL;
}

/* To some of Hugging Face's keys, null is not the default. */
static inline bool sbp_is_null(const sbp_assignment *last)
{
    return last && last->is_unset && !last->fault;
}

/* Whether it is another model's key, which this one may have without reading it. */
bool sbp_config_passes_over(const sbp_config *config, const sbp_assignment *assignment);

const sbp_assignment *sbp_config_any_rate(const sbp_config *config); /* of cluster.device */
bool sbp_assignments_have_rates(const sbp_assignments *assignments);

/* The pins that hold, in order; and an assignment for each glob in a list, which may be NULL.
 * `text` is the glob. */
sbp_assignments sbp_config_pins(sbp_arena *arena, const sbp_config *config);
sbp_assignments sbp_globs_of(sbp_arena *arena, const sbp_assignment *list);

/* The entries of a key that hold, in the order in which their names first came. */
sbp_assignments sbp_config_entries(sbp_arena *arena, const sbp_config *config, const sbp_key *key);

/* Equal for two configs that give the key the same value. */
uint64_t sbp_config_digest(sbp_arena *scratch, const sbp_config *config, const sbp_key *key);

/* Refuses faulty assignments, another model's keys, and those that ask for what this version cannot
 * do. */
sbp_status sbp_config_check_supported(const sbp_config *config, sbp_error *err);

/* `given` may be NULL. */
void sbp_warn_ignored(sbp_warnings *warnings, const sbp_assignment *given, const char *reason);

/* files.c: the files that a config names. What one of an assignment's paths stands for. One that
 * does not exist is taken as a pattern, whose matches are in the same order in every locale. In it,
 * ** is any number of folders. */
sbp_paths sbp_assigned_files(sbp_arena *arena, const sbp_assignment *assignment, int index);

#endif
