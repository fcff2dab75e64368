/* Prints docs/sbp.1 from the command's own help, so that the two cannot differ. */
#include <string.h>

#include "cli/cli.h"

static void print_escaped(const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '.' && (i == 0 || text[i - 1] == '\n'))
            fputs("\\&", stdout);
        if (text[i] == '\\' || text[i] == '-' || text[i] == '\'' || text[i] == '`')
            printf("\\%s", text[i] == '\\'  ? "e"
                           : text[i] == '-' ? "-"
                           : text[i] == '`' ? "(ga"
                                            : "(aq");
        else
            putchar(text[i]);
    }
}

static void print_between(const char *before, const char *text, const char *after)
{
    fputs(before, stdout);
    print_escaped(text, strlen(text));
    fputs(after, stdout);
}

/* The help's examples may follow a paragraph. */
static void print_command(const cli_command *command)
{
    const char *gap = strstr(command->examples, "\n\n");
    printf(".SS \"sbp %s", command->name);
    for (int i = 0; i < CLI_MOST_OPERANDS && command->operand[i]; i++)
        printf(" %s", command->operand[i]);
    print_between(" [flags]\"\n", command->summary, "\n");
    if (gap)
        print_escaped(command->examples, (size_t)(gap + 1 - command->examples));
    for (const cli_option *o = command->options; o->flag; o++) {
        print_between(".TP\n\\fB", o->flag, "\\fR");
        if (o->value)
            print_between(" \\fI", o->value, "\\fR");
        print_between("\n", o->help, o->repeats ? "; repeatable\n" : "\n");
    }
    print_between(".PP\n.EX\n", gap ? gap + 2 : command->examples, ".EE\n");
}

int main(void)
{
    puts(".\\\" Made by tools/write_manual.c\n.TH SBP 1 \"\" \"sbp " SBP_VERSION
         "\" \"User Commands\"");
    print_between(".SH NAME\nsbp \\- ", cli_purpose, "\n");
    puts(".SH SYNOPSIS\n.B sbp\n.I COMMAND\n.RI [ operands ]\n.RI [ flags ]\n"
         ".SH DESCRIPTION\n"
         "On each axis of a mesh of devices, a tensor is split (S), broadcast (B) or a partial sum "
         "(P).\n"
         "sbp picks these layouts for a training step, explains them, and exports or runs them.\n"
         "Results go to standard output, and messages to standard error.\n.SH COMMANDS");
    for (int c = 0; cli_commands[c]; c++)
        print_command(cli_commands[c]);
    print_between(".SH EXIT STATUS\n", cli_exit_statuses, "\n");
    puts(".SH ENVIRONMENT\n.TP\n.B SBP_GPU_MODULE\n"
         "The path of libsbp_gpu.so, if it is neither beside the program nor on the library path.\n"
         ".SH FILES\n.B sbp \\-\\-help\nprints the folder that holds these.\n"
         ".TP\n.I docs/\nThe manual. config.md lists every key.\n"
         ".TP\n.I configs/\nExamples, and config.schema.json, with which editors complete a "
         "config.\n"
         ".SH SEE ALSO\n.BR mpirun (1)");
    return fflush(stdout) != 0;
}
