/* From files and flags to a config's assignments. */
#include "driver/config/config.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "driver/libai/libai.h"
#include "formats/encoding.h"
#include "formats/model_folder.h"
#include "libsbp/base/map.h"
#include "models/import/model_file.h"

/* Where a tree of values comes from, and where its assignments go. */
typedef struct {
    sbp_arena *arena;
    sbp_assignments *list;
    const char *name; /* for messages */
    const char *file; /* that paths are relative to; NULL for the command line */
    bool has_lines;
    bool is_foreign; /* another tool's file, whose other keys are not ours to judge */
    bool is_import, is_flag;
    sbp_map *seen; /* where a file of ours gave each name; NULL for anything else */
} origin;

static sbp_status add(const origin *from, const char *name, const sbp_value *value, int line,
                      sbp_error *err);

static const char *where_in(const origin *from, int line)
{
    return sbp_where(from->arena, from->name, from->has_lines ? line : 0);
}

static sbp_assignment assignment_at(const origin *from, const sbp_key *key, int line)
{
    return (sbp_assignment){
        .key = key,
        .where = where_in(from, line),
        .file = from->name,
        .line = from->has_lines ? line : 0,
    };
}

static sbp_status add_pin(const origin *from, const char *glob, const char *layout, int line,
                          sbp_error *err)
{
    sbp_assignment pin = assignment_at(from, SBP_KEY(pins), line);
    pin.text = sbp_print(from->arena, "%s", glob);
    pin.is_flag = from->is_flag;
    pin.is_unset = strcasecmp(layout, "auto") == 0;
    if (!pin.is_unset && sbp_layout_parse(&pin.layout, layout, err) != SBP_OK) {
        if (err && layout[0] == '(' && !strchr(layout, ',') && strlen(layout) < sizeof "(S(0))")
            sbp_error_set(
                err, SBP_ERR_INPUT,
                "\"%s\" is not a layout; inside {...}, put a layout in quotes, as in \"(B, S(0))\"",
                layout);
        return sbp_error_at(pin.where, SBP_ERR_INPUT, err);
    }
    *SBP_PUSH(from->arena, *from->list) = pin;
    return SBP_OK;
}

static sbp_status import_model(sbp_assignment *assignment, sbp_arena *arena, sbp_error *err)
{
    const char *path = assignment->text;
    const sbp_value *root = NULL;
    sbp_bytes text;
    if (sbp_path_exists(sbp_folder_file(arena, path, SBP_FILE_ADAPTER_CONFIG)) &&
        !sbp_path_exists(sbp_folder_file(arena, path, SBP_FILE_CONFIG)))
        return SBP_BAD_INPUT(err,
                             "%s has adapters, and no model; give their model as model.from, and "
                             "this folder as train.lora.weights",
                             path);
    if (sbp_path_is_folder(path))
        path = sbp_print(arena, "%s%sconfig.json", path, sbp_path_ends_with(path, "/") ? "" : "/");
    else if (!sbp_path_exists(path))
        return SBP_BAD_INPUT(err,
                             "%s does not exist; give the path of a model file, or of a Hugging "
                             "Face config.json or folder",
                             path);
    else if (!sbp_path_ends_with(path, ".json"))
        return sbp_model_file_read(&assignment->model_file, arena, path, NULL, err);
    assignment->text = path;
    SBP_TRY(sbp_file_read(&text, arena, path, SBP_MOST_CONFIG_BYTES, err));
    SBP_TRY(sbp_json_parse(&root, arena, text, path, err));
    if (!sbp_value_get(root, "model_type")->kind && !sbp_value_get(root, "d_model")->kind)
        return SBP_BAD_INPUT(err, "%s has no model_type, so it is not a Hugging Face config", path);
    origin from = {.arena = arena,
                   .list = assignment->imported,
                   .name = path,
                   .file = path,
                   .is_foreign = true,
                   .is_import = true};
    return add(&from, "model", root, 0, err);
}

/* Of a file that has the keys of one section, with or without its name. */
static sbp_status import_section(sbp_assignment *assignment, sbp_arena *arena, const char *section,
                                 sbp_error *err)
{
    const sbp_value *root = NULL;
    sbp_bytes text;
    SBP_TRY(sbp_file_read(&text, arena, assignment->text, SBP_MOST_CONFIG_BYTES, err));
    SBP_TRY(sbp_yaml_parse(&root, arena, text, assignment->text, err));
    if (root->members.count == 1 && sbp_value_get(root, section)->kind)
        root = sbp_value_get(root, section);
    origin from = {.arena = arena,
                   .list = assignment->imported,
                   .name = assignment->text,
                   .file = assignment->text,
                   .has_lines = true,
                   .is_import = true,
                   .seen = &(sbp_map){.arena = arena}};
    return add(&from, section, root, 1, err);
}

static sbp_status parse(sbp_assignment *assignment, const origin *from, sbp_error *err)
{
    SBP_TRY(sbp_assignment_parse(assignment, from->arena, from->file, err));
    if (assignment->is_unset || !sbp_path_ends_with(assignment->key->name, ".from"))
        return SBP_OK;
    if (from->is_import)
        return SBP_BAD_INPUT(
            err, "a file that is read by `from` cannot name another; copy its keys here");
    assignment->imported = SBP_NEW(from->arena, sbp_assignments, 1);
    if (assignment->key == SBP_KEY(model_from))
        return import_model(assignment, from->arena, err);
    return import_section(assignment, from->arena,
                          assignment->key == SBP_KEY(cluster_from) ? "cluster" : "software", err);
}

static sbp_status parse_in_place(sbp_assignment *assignment, const origin *from, sbp_error *err)
{
    sbp_status status = parse(assignment, from, err);
    if (from->file || from->has_lines)
        status = sbp_error_at(assignment->key->name, status, err);
    return sbp_error_at(assignment->where, status, err);
}

/* For an assignment that may be overridden, or turn out to be another model's. */
static void parse_or_keep_fault(sbp_assignment *assignment, const origin *from)
{
    sbp_error fault;
    if (parse_in_place(assignment, from, &fault) == SBP_OK)
        return;
    assignment->fault = sbp_print(from->arena, "%s", fault.message);
    assignment->is_unset = true;
}

static bool counts_experts(const sbp_member *member)
{
    return sbp_path_ends_with(member->key, "_experts") && member->value->kind == SBP_VALUE_SCALAR &&
           strtol(member->value->text, NULL, 10) > 1;
}

/* For check.c, which refuses a family that would leave them out. */
static void note_experts(const origin *from, const sbp_member *member)
{
    sbp_assignment note = assignment_at(from, SBP_KEY(any_experts), member->line);
    note.value = member->value;
    note.text = member->key;
    note.is_foreign = true;
    note.is_imported = from->is_import;
    *SBP_PUSH(from->arena, *from->list) = note;
}

static bool is_among(const char *key, const char *const *keys)
{
    return sbp_word_find(&(int){0}, keys, key, NULL) == SBP_OK;
}

/* A multimodal config has its language model in text_config. Of its other keys, a file's are about
 * the whole, but for a few. Its class is never that of the part. */
static bool is_passed_over(const origin *from, const sbp_value *model, const char *key)
{
    const sbp_value *inner = sbp_value_get(model, "text_config");
    if (strcmp(key, "architectures") == 0)
        return inner->members.count || sbp_value_get(model, "vision_config")->members.count;
    if (!inner->members.count)
        return false;
    return sbp_value_get(inner, key)->kind ||
           (from->is_foreign &&
            !is_among(key, SBP_WORDS("model_type", "text_config", "tie_word_embeddings",
                                     "quantization_config")));
}

static sbp_status add_members(const origin *from, const char *section, const sbp_value *map,
                              sbp_error *err)
{
    bool is_model = strcmp(section, "model") == 0;
    const sbp_value *inner = sbp_value_get(map, "text_config");
    if (strcmp(section, "train.lora") == 0 && !map->members.count)
        return SBP_BAD_INPUT(err, "%s: train.lora needs a rank, as in {rank: 16}", from->name);
    /* The model's type goes first: unless it is ours, its other keys are beside the point. */
    for (int pass = 0; pass < 2; pass++)
        for (const sbp_member *m = map->members.at; m < SBP_END(map->members); m++) {
            bool first = is_among(m->key, SBP_WORDS("model_type", "from"));
            if (first != (pass == 0) || (is_model && is_passed_over(from, map, m->key)))
                continue;
            if (is_model && from->is_foreign && counts_experts(m))
                note_experts(from, m);
            SBP_TRY(add(from, sbp_join(from->arena, section, ".", m->key), m->value, m->line, err));
        }
    return is_model && inner->kind == SBP_VALUE_MAP ? add_members(from, section, inner, err)
                                                    : SBP_OK;
}

/* Leaves the old list as it was, for sbp_config_set() to fall back on. */
static void clear_section(const origin *from, const char *section, bool only_foreign)
{
    sbp_assignments kept = {0};
    size_t length = strlen(section);
    for (int i = 0; i < from->list->count; i++) {
        const char *name = from->list->at[i].key->name;
        if (strncmp(name, section, length) != 0 || name[length] != '.' ||
            (only_foreign && !from->list->at[i].is_foreign))
            *SBP_PUSH(from->arena, kept) = from->list->at[i];
    }
    *from->list = kept;
}

/* A cluster file with rates, given on top of a config, replaces that config's preset. */
static void drop_preset(const origin *from, const sbp_assignments *imported)
{
    if (!sbp_assignments_have_rates(imported))
        return;
    const sbp_assignments all = *from->list;
    int last = -1;
    for (int i = 0; i < all.count; i++)
        if (all.at[i].key == SBP_KEY(preset))
            last = i;
    *from->list = (sbp_assignments){0};
    for (int i = 0; i < all.count; i++)
        if (i > last || !strstr(all.at[i].key->name, "cluster.device"))
            *SBP_PUSH(from->arena, *from->list) = all.at[i];
}

/* Nested and dotted keys can name the same key, which YAML itself does not see. */
static sbp_status check_unrepeated(const origin *from, const char *name, int line, sbp_error *err)
{
    void **first =
        from->seen && !from->is_foreign ? sbp_name_slot(from->seen, name) : &(void *){NULL};
    if (*first)
        return SBP_BAD_INPUT(err, "%s: %s is given twice, first at %s; keep one",
                             where_in(from, line), name, (const char *)*first);
    *first = (void *)where_in(from, line);
    return SBP_OK;
}

/* Returns false if `name` does not lie below a key of entries. */
static bool add_entry(const origin *from, const char *name, const sbp_value *value, int line)
{
    for (const sbp_key *key = sbp_keys; key < sbp_keys + SBP_KEY_COUNT && !from->is_foreign;
         key++) {
        size_t length = key->type == SBP_KEY_ENTRIES ? strlen(key->name) : 0;
        if (!length || strncmp(name, key->name, length) != 0 || name[length] != '.')
            continue;
        sbp_assignment entry = assignment_at(from, key, line);
        entry.value = value;
        entry.text = "";
        entry.entry = sbp_print(from->arena, "%s", name + length + 1);
        *SBP_PUSH(from->arena, *from->list) = entry;
        return true;
    }
    return false;
}

static const char *model_so_far(const origin *from)
{
    sbp_config config = {.assignments = *from->list};
    sbp_config_settle(&config);
    return config.model;
}

static sbp_status add(const origin *from, const char *name, const sbp_value *value, int line,
                      sbp_error *err)
{
    static const char pins[] = "parallel.pins.";
    if (from->seen && strncmp(name, "x-", 2) == 0) /* a place for anchors */
        return SBP_OK;
    const sbp_key *key = sbp_key_find(name);
    bool is_section = sbp_key_is_section(name);
    bool has_members =
        is_section || (key && (key->type == SBP_KEY_PINS || key->type == SBP_KEY_ENTRIES));
    if (!has_members || (key && value->kind != SBP_VALUE_MAP))
        SBP_TRY(check_unrepeated(from, name, line, err));
    if (add_entry(from, name, value, line))
        return SBP_OK;
    if (strncmp(name, pins, strlen(pins)) == 0)
        return add_pin(from, name + strlen(pins), sbp_value_flat(from->arena, value), line, err);
    const char *where = where_in(from, line);
    const char *model = model_so_far(from);
    if (key && from->is_foreign && (key->is_of_graphs || key == SBP_KEY(model_from)))
        return SBP_OK;
    if (value->kind == SBP_VALUE_MAP && has_members)
        return add_members(from, name, value, err);
    if (!key && is_section && value->kind != SBP_VALUE_NULL)
        return SBP_BAD_INPUT(err, "%s: %s must be a map, with a `key: value` on each line%s", where,
                             *name ? name : "a config", *name ? ", indented below it" : "");
    if (!key && is_section && !from->has_lines)
        clear_section(from, name, false);
    if (!key && (from->is_foreign || is_section))
        return SBP_OK;
    if (!key)
        return sbp_error_at(where, sbp_key_refuse(name, model, err), err);
    sbp_assignment assignment = assignment_at(from, key, line);
    assignment.value = value;
    assignment.is_foreign = from->is_foreign;
    assignment.is_flag = from->is_flag;
    assignment.is_imported = from->is_import;
    if (from->is_foreign || (key->is_harmless && !sbp_key_suits(key, model)))
        parse_or_keep_fault(&assignment, from);
    else
        SBP_TRY(parse_in_place(&assignment, from, err));
    if (!assignment.is_unset && key == SBP_KEY(model_from)) /* replaces another tool's model */
        clear_section(from, "model", true);
    if (assignment.imported && !from->seen && key == SBP_KEY(cluster_from))
        drop_preset(from, assignment.imported);
    *SBP_PUSH(from->arena, *from->list) = assignment;
    /* A preset replaces the rates before it, but within one file order means nothing. */
    if (from->seen && key->is_section) {
        memmove(from->list->at + 1, from->list->at,
                (size_t)(from->list->count - 1) * sizeof assignment);
        from->list->at[0] = assignment;
    }
    return SBP_OK;
}

static sbp_status import_libai(sbp_config *config, origin from, const sbp_value *root,
                               sbp_error *err)
{
    sbp_libai libai;
    SBP_TRY(sbp_libai_read(&libai, config->arena, root, config->name, from.file, err));
    config->warnings = libai.warnings.lines;
    config->files = libai.files;
    config->departure = libai.departure;
    from.is_foreign = true;
    for (int i = 0; i < libai.entries.count; i++) {
        const sbp_libai_entry *entry = &libai.entries.at[i];
        from.list = entry->is_of_own_plan ? &config->own_plan : &config->assignments;
        SBP_TRY(add(&from, entry->key, entry->value, entry->line, err));
        if (entry->fault)
            SBP_END(*from.list)[-1].fault = entry->fault;
    }
    return SBP_OK;
}

static size_t most_bytes(sbp_bytes start)
{
    return sbp_is_model_content(start) ? SBP_MOST_FILE_BYTES : SBP_MOST_CONFIG_BYTES;
}

static sbp_status load(sbp_config **out, sbp_arena *arena, const char *path, sbp_error *err)
{
    sbp_config *config = *out = SBP_NEW(arena, sbp_config, 1);
    config->stop = SBP_NEW(arena, atomic_bool, 1);
    bool piped = path && strcmp(path, "-") == 0;
    config->arena = arena;
    config->name = !path ? "config" : piped ? "standard input" : sbp_print(arena, "%s", path);
    if (!path)
        return SBP_OK;
    origin from = {.arena = arena,
                   .list = &config->assignments,
                   .name = config->name,
                   .file = piped ? NULL : config->name,
                   .has_lines = true,
                   .seen = &(sbp_map){.arena = arena}};
    sbp_assignment model = {.key = SBP_KEY(model_from),
                            .where = config->name,
                            .text = config->name,
                            .imported = SBP_NEW(arena, sbp_assignments, 1)};
    const sbp_value *root = NULL;
    sbp_bytes text = {"", 0};
    bool is_text = piped || !(sbp_path_is_folder(path) || sbp_is_model_path(path));
    if (is_text)
        SBP_TRY(sbp_file_read_by(&text, arena, path, most_bytes, err));
    if (sbp_is_model_content(text)) {
        SBP_TRY(sbp_model_file_read(&model.model_file, arena, config->name, &text, err));
        *SBP_PUSH(arena, config->assignments) = model;
        return SBP_OK;
    }
    if (is_text) {
        SBP_TRY(sbp_text_decode(&text, arena, config->name, err));
        from.has_lines = !sbp_path_ends_with(path, ".json");
        SBP_TRY(
            (from.has_lines ? sbp_yaml_parse : sbp_json_parse)(&root, arena, text, from.name, err));
        if (root->kind == SBP_VALUE_NULL)
            return SBP_BAD_INPUT(
                err, "%s is empty; a config names a model and a cluster, as those in configs/ do",
                config->name);
        if (sbp_is_libai(root))
            return import_libai(config, from, root, err);
        bool is_json = !from.has_lines || (piped && text.data[strspn(text.data, " \t\r\n")] == '{');
        if (!is_json || !sbp_value_get(root, "model_type")->kind)
            return add(&from, "", root, 1, err);
    }
    if (piped) { /* a Hugging Face config */
        from.is_foreign = true;
        return add(&from, "model", root, 1, err);
    }
    SBP_TRY(import_model(&model, arena, err));
    *SBP_PUSH(arena, config->assignments) = model;
    return SBP_OK;
}

static sbp_status create(sbp_config **out, sbp_arena *arena, const char *path, sbp_error *err)
{
    SBP_TRY(load(out, arena, path, err));
    sbp_config_settle(*out);
    return SBP_OK;
}

sbp_status sbp_config_create(sbp_config **out, const char *path, sbp_error *err)
{
    SBP_RETURN_CREATED(out, arena, err, create(out, arena, path, err));
}

void sbp_config_free(sbp_config *config)
{
    if (config)
        sbp_arena_free(config->arena);
}

sbp_status sbp_config_add_run(sbp_config *config, const sbp_value *run, sbp_error *err)
{
    const sbp_assignment *list = config->given.runs;
    bool is_file = !list->is_flag && strcmp(config->name, "standard input") != 0;
    const origin from = {.arena = config->arena,
                         .list = &config->assignments,
                         .name = list->file,
                         .file = is_file ? list->file : NULL,
                         .has_lines = list->line > 0};
    for (const sbp_member *m = run->members.at; m < SBP_END(run->members); m++)
        if (strcmp(m->key, "measured") != 0 &&
            strncmp(m->key, "measured.", strlen("measured.")) != 0)
            SBP_TRY(add(&from, m->key, m->value, m->line, err));
    sbp_config_settle(config);
    return SBP_OK;
}

static origin flag_origin(sbp_config *config, const char *flag, const char *key)
{
    const char *name = sbp_print(config->arena, "%s %s", flag, key);
    return (origin){
        .arena = config->arena, .list = &config->assignments, .name = name, .is_flag = true};
}

static sbp_status set(sbp_config *config, const char *key, const char *text, sbp_error *err)
{
    origin from = flag_origin(config, "--set", key);
    const sbp_value *value = NULL;
    SBP_TRY(sbp_yaml_parse(&value, config->arena, (sbp_bytes){text, strlen(text)}, from.name, err));
    if (!value->members.count && (*text == '#' || strstr(text, " #")) && !strchr(value->text, '#'))
        return SBP_BAD_INPUT(err, "%s: in YAML, # starts a comment; put the value in quotes",
                             from.name);
    return add(&from, key, value, 0, err);
}

sbp_status sbp_config_set(sbp_config *config, const char *key, const char *value, sbp_error *err)
{
    if (!key || !value)
        return SBP_BAD_INPUT(err, "give a key and a value; \"null\" unsets the key");
    sbp_assignments before = config->assignments;
    sbp_status status;
    SBP_GUARD(status, config->arena, err, set(config, key, value, err));
    if (status != SBP_OK)
        config->assignments = before;
    sbp_config_settle(config);
    return status;
}

static sbp_status pin(sbp_config *config, const char *glob, const char *layout, sbp_error *err)
{
    origin from = flag_origin(config, "--pin", glob);
    return add_pin(&from, glob, layout, 0, err);
}

sbp_status sbp_config_pin(sbp_config *config, const char *glob, const char *layout, sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, config->arena, err, pin(config, glob, layout, err));
    sbp_config_settle(config);
    return status;
}

void sbp_config_watch(sbp_config *config, sbp_progress *progress, void *context)
{
    config->progress = progress;
    config->progress_context = context;
}

void sbp_config_interrupt(sbp_config *config, int is_interrupted)
{
    atomic_store(config->stop, is_interrupted != 0);
}
