/* A launch as text: a shell script that starts the framework's own, or a Python script. */
#include <inttypes.h>
#include <string.h>

#include "report/export/export.h"

extern const unsigned char sbp_torchtitan_text[], sbp_trainer_text[]; /* from scripts/ */

static void write_torchrun(FILE *out, const sbp_launch *l, const char *line_break)
{
    fprintf(out, "torchrun --nnodes %" PRId64 " --nproc-per-node %" PRId64, l->nodes,
            l->devices_per_node);
    if (l->nodes > 1)
        fprintf(out,
                " --node-rank \"${NODE_RANK:?}\" \\\n"
                "%s    --master-addr \"${MASTER_ADDR:?}\" --master-port \"${MASTER_PORT:-29500}\"",
                line_break);
}

static const char on_each_node[] = "# Run it on each node, with MASTER_ADDR and NODE_RANK set.\n";

/* A script in a folder imports modules from the top one. */
static bool needs_path(const sbp_launch *l)
{
    return strchr(l->script, '/');
}

void sbp_write_shell_job(const sbp_export *e, const sbp_launch *l)
{
    fprintf(e->out,
            "#\n# Run it in %s's folder, with your flags for data, tokenizer and optimizer.\n%s",
            e->framework->title, l->nodes > 1 ? on_each_node : "");
    if (needs_path(l))
        fputs("export PYTHONPATH=\".${PYTHONPATH:+:$PYTHONPATH}\"\n", e->out);
    if (l->variable)
        fprintf(e->out, l->variable_value ? "export %s=%s\n" : "unset %s\n", l->variable,
                l->variable_value);
    write_torchrun(e->out, l, "");
    fprintf(e->out, " %s \\\n", l->script);
    for (const sbp_launch_setting *flag = l->settings.at; flag < SBP_END(l->settings); flag++) {
        fprintf(e->out, "    %s", flag->name);
        for (int i = 0; i < flag->values.count; i++)
            fprintf(e->out, strpbrk(flag->values.at[i], "|[") ? " '%s'" : " %s",
                    flag->values.at[i]);
        fputs(" \\\n", e->out);
    }
    fputs("    \"$@\"\n", e->out);
}

void sbp_write_shell_members(sbp_json *json, const sbp_launch *l)
{
    sbp_json_string(json, "script", l->script);
    sbp_json_open(json, "environment", '{');
    if (l->variable_value)
        sbp_json_string(json, l->variable, l->variable_value);
    if (needs_path(l))
        sbp_json_string(json, "PYTHONPATH", ".");
    sbp_json_close(json, '}');
    sbp_json_open(json, "flags", '[');
    for (const sbp_launch_setting *flag = l->settings.at; flag < SBP_END(l->settings); flag++) {
        sbp_json_string(json, NULL, flag->name);
        for (int i = 0; i < flag->values.count; i++)
            sbp_json_string(json, NULL, flag->values.at[i]);
    }
    sbp_json_close(json, ']');
}

/* Python reads JSON's strings, numbers and lists, and spells its truths otherwise. */
static void write_setting(sbp_json *json, const sbp_launch_setting *setting, bool is_python)
{
    bool is_list = setting->kind == SBP_SETTING_TEXTS || setting->kind == SBP_SETTING_NUMBERS;
    bool is_text = setting->kind == SBP_SETTING_TEXTS || setting->kind == SBP_SETTING_TEXT;
    if (is_list)
        sbp_json_open(json, setting->name, '[');
    for (int i = 0; i < setting->values.count; i++) {
        const char *value = setting->values.at[i];
        if (is_python && setting->kind == SBP_SETTING_TRUTH)
            value = *value == 't' ? "True" : "False";
        (is_text ? sbp_json_string : sbp_json_word)(json, is_list ? NULL : setting->name, value);
    }
    if (is_list)
        sbp_json_close(json, ']');
}

static void write_section(sbp_json *json, const char *key, const sbp_launch *l, const char *section,
                          bool is_python)
{
    sbp_json_open(json, key, '{');
    for (const sbp_launch_setting *s = l->settings.at; s < SBP_END(l->settings); s++)
        if (strcmp(s->section, section) == 0)
            write_setting(json, s, is_python);
    sbp_json_close(json, '}');
}

/* The template has an empty dict for each section. */
void sbp_write_python_job(const sbp_export *e, const sbp_launch *l)
{
    static const char empty[] = ": dict[str, Any] = {}\n";
    const char *text = (const char *)(strcmp(l->template, "trainer") == 0 ? sbp_trainer_text
                                                                          : sbp_torchtitan_text);
    fprintf(e->out, "#\n%s#   ", l->nodes > 1 ? on_each_node : "");
    write_torchrun(e->out, l, "#   ");
    fputs(" THIS_FILE FLAGS\n", e->out);
    for (const char *line = text, *end; (end = strchr(line, '\n')); line = end + 1) {
        size_t name = strspn(line, "ABCDEFGHIJKLMNOPQRSTUVWXYZ");
        const char *section = sbp_print(e->arena, "%.*s", (int)name, line);
        if (!name || strncmp(line + name, empty, strlen(empty)) != 0) {
            fwrite(line, 1, (size_t)(end + 1 - line), e->out);
            continue;
        }
        fprintf(e->out, "%s: dict[str, Any] = ", section);
        write_section(&(sbp_json){.file = e->out, .broken_depth = 1}, NULL, l, section, true);
    }
}

void sbp_write_python_members(sbp_json *json, const sbp_launch *l)
{
    for (const sbp_launch_setting *s = l->settings.at; s < SBP_END(l->settings); s++)
        if (s == l->settings.at || strcmp(s->section, s[-1].section) != 0)
            write_section(json, s->section, l, s->section, false);
}
