/* Finds the subcommand, and reads its flags. */
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/ranks.h"

/* The help's examples name files of an installation, which lie beside its bin/. */
static void print_place_of_examples(FILE *out)
{
    static const char beside[] = "/../share/sbp";
    char path[PATH_MAX] = "";
    char folder[PATH_MAX];
    char *slash = readlink("/proc/self/exe", path, sizeof path - sizeof beside) > 0
                      ? strrchr(path, '/')
                      : NULL;
    if (!slash)
        return;
    memcpy(slash, beside, sizeof beside);
    if (realpath(path, folder))
        fprintf(out, "\nconfigs/ and docs/ are in %s\n", folder);
}

static void print_overview(FILE *out)
{
    fprintf(out, "sbp %s.\n\nusage: sbp COMMAND ...\n\n", cli_purpose);
    for (int c = 0; cli_commands[c]; c++)
        fprintf(out, "  %-11s %s\n", cli_commands[c]->name, cli_commands[c]->summary);
    fprintf(out, "\n`sbp COMMAND --help` has each one's flags and examples.\nExit status: %s\n",
            cli_exit_statuses);
    print_place_of_examples(out);
}

static void print_help(const cli_command *command)
{
    enum { COLUMN = 24 };
    printf("usage: sbp %s ", command->name);
    for (int i = 0; i < CLI_MOST_OPERANDS && command->operand[i]; i++)
        printf("%s ", command->operand[i]);
    printf("[flags]\n\n%s\n\n", command->summary);
    for (const cli_option *o = command->options; o->flag; o++) {
        int used = printf("  %s %s", o->flag, o->value ? o->value : "");
        printf("%*s%s%s\n", COLUMN - used, "", o->help, o->repeats ? "; repeatable" : "");
    }
    printf("\n%s", command->examples);
    if (strstr(command->examples, "configs/"))
        print_place_of_examples(stdout);
}

static bool is_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

/* Reads the flag at argv[*at], written as `--flag value` or `--flag=value`. */
static sbp_status read_flag(cli_args *args, const cli_command *command, char **argv, int *at,
                            sbp_error *err)
{
    const char *word = argv[*at];
    size_t length = strcspn(word, "=");
    const cli_option *option = command->options;
    while (option->flag &&
           (strlen(option->flag) != length || strncmp(option->flag, word, length) != 0))
        option++;
    if (!option->flag)
        return CLI_BAD_INPUT(err, "%s has no flag %.*s", command->name, (int)length, word);
    if (!option->repeats && cli_value(args, option->flag))
        return CLI_BAD_INPUT(err, "%s is given twice", option->flag);
    if (!option->value && word[length])
        return CLI_BAD_INPUT(err, "%s takes no value", option->flag);
    const char *value = !option->value ? "" : word[length] ? word + length + 1 : argv[++*at];
    if (!value || (option->value && (!*value || strncmp(value, "--", 2) == 0)))
        return CLI_BAD_INPUT(err, "%s needs a value: %s", option->flag, option->value);
    args->given[args->count++] = (struct cli_given){option->flag, value};
    return SBP_OK;
}

static sbp_status read_args(cli_args *args, const cli_command *command, int argc, char **argv,
                            sbp_error *err)
{
    int count = 0;
    for (int at = 2; at < argc; at++) {
        if (argv[at][0] == '-' && argv[at][1]) {
            CLI_TRY(read_flag(args, command, argv, &at, err));
        } else if (!command->operand[0]) {
            return CLI_BAD_INPUT(err, "%s takes only flags, and \"%s\" is none", command->name,
                                 argv[at]);
        } else if (count == CLI_MOST_OPERANDS || !command->operand[count]) {
            return CLI_BAD_INPUT(err, "%s takes one %s, and \"%s\" would be a second",
                                 command->name, command->operand[count - 1], argv[at]);
        } else {
            args->operand[count++] = argv[at];
        }
    }
    return count == CLI_MOST_OPERANDS || !command->operand[count]
               ? SBP_OK
               : CLI_BAD_INPUT(err, "%s is missing", command->operand[count]);
}

/* Under mpirun the ranks meet even after a bad flag, so that one of them reports it. */
static bool is_launched(const cli_command *command)
{
    return getenv("OMPI_COMM_WORLD_RANK") && (command == &cli_train || command == &cli_calibrate);
}

static int finish_printing(void)
{
    sbp_error err;
    return cli_finish(cli_flush(&err), &err);
}

static int run(const cli_command *command, int argc, char **argv)
{
    for (int at = 2; at < argc; at++)
        if (is_help(argv[at])) {
            print_help(command);
            return finish_printing();
        }
    sbp_error err;
    cli_args args = {.command = command->name, .given = calloc((size_t)argc, sizeof *args.given)};
    if (!args.given)
        return cli_finish(CLI_OUT_OF_MEMORY(&err), &err);
    sbp_error cause;
    if (read_args(&args, command, argc, argv, &cause) != SBP_OK) {
        CLI_BAD_INPUT(&err, "%.900s; see sbp %s --help", cause.message, command->name);
        args.refusal = &err;
    }
    int status = !args.refusal          ? command->run(&args)
                 : is_launched(command) ? cli_run_on_ranks(&args, NULL)
                                        : cli_finish(SBP_ERR_INPUT, args.refusal);
    free(args.given);
    return status;
}

int main(int argc, char **argv)
{
    signal(SIGXFSZ, SIG_IGN); /* so that a limit on file sizes is an error, as a full disk is */
    if (argc > 1 && (is_help(argv[1]) || strcmp(argv[1], "help") == 0)) {
        print_overview(stdout);
        return finish_printing();
    }
    if (argc > 1 && strcmp(argv[1], "--version") == 0) {
        puts("sbp " SBP_VERSION);
        return finish_printing();
    }
    for (int c = 0; argc > 1 && cli_commands[c]; c++)
        if (strcmp(argv[1], cli_commands[c]->name) == 0)
            return run(cli_commands[c], argc, argv);
    if (argc > 1)
        fprintf(stderr, "sbp: there is no command \"%s\"\n\n", argv[1]);
    print_overview(stderr);
    return CLI_BAD_USAGE;
}
