#include "formats/config_files.h"

#include <glob.h>
#include <stdlib.h>
#include <string.h>

static void free_matches(void *matches)
{
    globfree(matches);
}

static int by_bytes(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* The config's own folder, which goes before what was typed, is no pattern. */
static const char *pattern_of(sbp_arena *arena, const char *path, const char *typed)
{
    size_t folder = strlen(path) - strlen(typed);
    char *pattern = sbp_alloc(arena, 2 * strlen(path) + 1, 1);
    for (size_t i = 0, length = 0; path[i]; i++) {
        if (i < folder && strchr("*?[\\", path[i]))
            pattern[length++] = '\\';
        pattern[length++] = path[i];
    }
    return pattern;
}

sbp_paths sbp_setting_files(sbp_arena *arena, const sbp_setting *setting, int index)
{
    const sbp_value *value = setting->value;
    const char *typed = (value->members.count ? value->members.at[index].value : value)->text;
    const char *path = setting->paths[index];
    sbp_paths files = {0};
    if (sbp_path_exists(path) || !strpbrk(typed, "*?[")) {
        *SBP_PUSH(arena, files) = path;
        return files;
    }
    glob_t *matches = SBP_NEW(arena, glob_t, 1);
    sbp_arena_defer(arena, free_matches, matches);
    if (glob(pattern_of(arena, path, typed), GLOB_NOSORT, NULL, matches) == GLOB_NOSPACE)
        sbp_arena_unwind(arena);
    for (size_t i = 0; i < matches->gl_pathc; i++)
        *SBP_PUSH(arena, files) = matches->gl_pathv[i];
    if (files.count)
        qsort(files.at, (size_t)files.count, sizeof *files.at, by_bytes);
    return files;
}

static bool names_file(sbp_arena *scratch, const sbp_setting *setting, const char *path)
{
    for (int i = 0; setting->key->type == SBP_KEY_PATHS && i < setting->integer; i++) {
        sbp_paths files = sbp_setting_files(scratch, setting, i);
        for (int f = 0; f < files.count; f++)
            if (sbp_path_is_same(files.at[f], path))
                return true;
    }
    return setting->key->type == SBP_KEY_PATH && sbp_path_is_same(setting->text, path);
}

static sbp_status check_output(sbp_arena *scratch, const sbp_config *config, const char *path,
                               sbp_error *err)
{
    const char *input = sbp_path_is_same(config->name, path) ? "the config" : NULL;
    for (int i = 0; i < config->settings.count && !input && sbp_path_exists(path); i++) {
        const sbp_setting *setting = &config->settings.at[i];
        if (!setting->is_unset && names_file(scratch, setting, path))
            input = setting->key->name;
    }
    return input ? SBP_BAD_INPUT(err, "writing %s would replace %s; name another file", path, input)
                 : SBP_OK;
}

sbp_status sbp_config_check_output(const sbp_config *config, const char *path, sbp_error *err)
{
    sbp_arena *scratch = sbp_arena_create();
    sbp_status status;
    SBP_GUARD(status, scratch, err, check_output(scratch, config, path, err));
    sbp_arena_free(scratch);
    return status;
}
