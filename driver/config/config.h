/* A config is a list of parsed settings, of which the last for a key holds. Each value is checked
 * when it is set, so reading one cannot fail. What is wrong in another tool's file may yet be
 * overridden, so it reads as unset, and sbp_config_check_supported() reports it. */
#ifndef SBP_DRIVER_CONFIG_CONFIG_H
#define SBP_DRIVER_CONFIG_CONFIG_H

#include "driver/config/keys.h"
#include "sbp/config.h"

typedef struct sbp_settings {
    sbp_setting *at;
    int count, capacity;
} sbp_settings;

struct sbp_config {
    sbp_arena *arena;
    const char *name;     /* for messages */
    const char *warnings; /* a line each */
    const char
        *departure; /* of the model that our keys give, from another tool's; static, or NULL */
    sbp_settings settings;
    sbp_paths files; /* that were read for it, and that no setting names */
    sbp_settings
        hand_plan; /* of an imported config: on top of the others, they give its own plan */
    sbp_progress *progress;
    void *progress_context;
};

/* A copy that can be changed. It shares the values, so the original must outlive it. */
sbp_config *sbp_config_copy(sbp_arena *arena, const sbp_config *config);

/* The pins that hold, in order; and a setting for each glob of a key. `text` is the glob. */
sbp_settings sbp_config_pins(sbp_arena *arena, const sbp_config *config);
sbp_settings sbp_config_globs(sbp_arena *arena, const sbp_config *config, const char *key);

/* The entries of a key that hold, in the order in which their names first came. */
sbp_settings sbp_config_entries(sbp_arena *arena, const sbp_config *config, const char *key);

/* The setting, from the config itself or else from a `from` file; NULL if it is absent or unset, or
 * if the model passes over it. */
const sbp_setting *sbp_config_get(const sbp_config *config, const char *key);

/* The same, without looking in `from` files or in another tool's config. */
const sbp_setting *sbp_config_get_own(const sbp_config *config, const char *key);

/* The setting, if it is null. To some of Hugging Face's keys that is not the default. */
const sbp_setting *sbp_config_get_null(const sbp_config *config, const char *key);

/* The last for the key, even if it is unset, faulty or passed over; NULL if there is none. */
const sbp_setting *sbp_config_last(const sbp_config *config, const char *key);

/* Whether it is another model's key, which this one may have without reading it. */
bool sbp_config_passes_over(const sbp_config *config, const sbp_setting *setting);

int64_t sbp_config_integer(const sbp_config *config, const char *key, int64_t fallback);
double sbp_config_number(const sbp_config *config, const char *key, double fallback);
const char *sbp_config_where(const sbp_config *config,
                             const char *key); /* else the config's name */

/* Equal for two configs that give the key the same value. */
uint64_t sbp_config_digest(sbp_arena *scratch, const sbp_config *config, const sbp_key *key);

const sbp_setting *sbp_config_any_rate(const sbp_config *config); /* of cluster.device; or NULL */

unsigned sbp_config_model(const sbp_config *config); /* a set of one model type, or 0 */
bool sbp_config_is_for_megatron(const sbp_config *config);

/* Refuses faulty settings, another model's keys, and those that ask for what this version cannot
 * do. */
sbp_status sbp_config_check_supported(const sbp_config *config, sbp_error *err);

#endif
