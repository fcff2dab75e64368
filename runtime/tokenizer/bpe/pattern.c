#include "runtime/tokenizer/bpe/pattern.h"

#include <ctype.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* PCRE2's own limit on the steps of one match would stop a long run of spaces. */
enum { LEAST_STEPS = 1 << 20, STEPS_PER_BYTE = 16 };
enum { FIRST_STACK_BYTES = 32 << 10, MOST_STACK_BYTES = 64 << 20 };

/* PCRE2's \s also takes U+180E, which Unicode no longer counts as white space. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

struct sbp_pattern {
    pcre2_code *code;
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack; /* NULL where the system allows no JIT */
};

typedef struct {
    const char *in;
    char *out;
    int depth; /* of classes, which Oniguruma nests */
} regex_translation;

static bool begins(const regex_translation *t, const char *text)
{
    return strncmp(t->in, text, strlen(text)) == 0;
}

static bool replace(regex_translation *t, size_t taken, const char *text)
{
    t->in += taken;
    t->out = stpcpy(t->out, text);
    return true;
}

static bool copy(regex_translation *t, size_t size)
{
    memcpy(t->out, t->in, size);
    t->in += size;
    t->out += size;
    return true;
}

static bool translate_escape(regex_translation *t)
{
    char letter = t->in[1];
    if (letter == 's')
        return replace(t, 2, t->depth ? SPACES : "[" SPACES "]");
    if (letter == 'S' && !t->depth)
        return replace(t, 2, "[^" SPACES "]");
    if (letter == 'u' && strspn(t->in + 2, "0123456789abcdefABCDEF") >= 4)
        return replace(t, 2, "\\x{") && copy(t, 4) && replace(t, 0, "}");
    if (begins(t, "\\p{") || begins(t, "\\P{")) {
        size_t length = strcspn(t->in + 3, "}");
        /* To PCRE2, a script's bare name also means the marks that it shares with others. */
        return t->in[3 + length] && copy(t, 3) && replace(t, 0, length > 2 ? "sc:" : "") &&
               copy(t, length + 1);
    }
    return letter && (!isalnum((unsigned char)letter) || strchr("SdDrntfxAzZ", letter)) &&
           copy(t, 2);
}

/* A class within a class adds to it. */
static bool translate_in_class(regex_translation *t)
{
    if (begins(t, "&&") || begins(t, "[^") || begins(t, "[:"))
        return false;
    if (*t->in != '[' && *t->in != ']')
        return copy(t, 1);
    t->depth += *t->in == '[' ? 1 : -1;
    return replace(t, 1, t->depth ? "" : "]");
}

static bool translate_outside(regex_translation *t)
{
    if (*t->in == '{') {
        size_t length = strspn(t->in + 1, "0123456789,");
        const char *end = t->in + 1 + length;
        bool is_range = memchr(t->in + 1, ',', length) != NULL;
        if (t->in[1] == ',' || (*end == '}' && (end[1] == '+' || (end[1] == '?' && !is_range))))
            return false;
    }
    if (begins(t, "(*") ||
        (begins(t, "(?") && !begins(t, "(?i:") && !(t->in[2] && strchr(":=!<>", t->in[2]))))
        return false;
    t->depth = *t->in == '[';
    return copy(t, 1);
}

static sbp_status translate(const char **out, sbp_arena *arena, const char *regex, sbp_error *err)
{
    regex_translation t = {.in = regex, .out = sbp_alloc(arena, strlen(regex) + 1, sizeof SPACES)};
    *out = t.out;
    while (*t.in) {
        bool is_done = false;
        if (*t.in == '\\')
            is_done = translate_escape(&t);
        else
            is_done = t.depth ? translate_in_class(&t) : translate_outside(&t);
        if (!is_done)
            return SBP_BAD_INPUT(err, "a regular expression is not supported where it has %.12s",
                                 t.in);
    }
    return SBP_OK;
}

static void release(void *pattern)
{
    const sbp_pattern *p = pattern;
    pcre2_jit_stack_free(p->stack);
    pcre2_match_context_free(p->context);
    pcre2_match_data_free(p->match);
    pcre2_code_free(p->code);
}

static sbp_status describe(int code, sbp_error *err)
{
    PCRE2_UCHAR cause[128];
    if (code == PCRE2_ERROR_NOMEMORY || code == PCRE2_ERROR_HEAP_FAILED)
        return SBP_OUT_OF_MEMORY(err);
    pcre2_get_error_message(code, cause, sizeof cause);
    return SBP_BAD_INPUT(err, "PCRE2 cannot run a regular expression: %s", (const char *)cause);
}

sbp_status sbp_pattern_compile(const sbp_pattern **out, sbp_arena *arena, const char *text,
                               bool is_regex, sbp_error *err)
{
    sbp_pattern *p = SBP_NEW(arena, sbp_pattern, 1);
    uint32_t options = PCRE2_UTF | (is_regex ? PCRE2_UCP | PCRE2_MULTILINE : PCRE2_LITERAL);
    int code = 0;
    sbp_arena_defer(arena, release, p);
    if (is_regex)
        SBP_TRY(translate(&text, arena, text, err));
    p->code = pcre2_compile((PCRE2_SPTR)text, strlen(text), options, &code, &(size_t){0}, NULL);
    if (!p->code)
        return describe(code, err);
    p->match = pcre2_match_data_create(1, NULL);
    p->context = pcre2_match_context_create(NULL);
    if (!p->match || !p->context)
        return SBP_OUT_OF_MEMORY(err);
    if (pcre2_jit_compile(p->code, PCRE2_JIT_COMPLETE) == 0)
        p->stack = pcre2_jit_stack_create(FIRST_STACK_BYTES, MOST_STACK_BYTES, NULL);
    pcre2_jit_stack_assign(p->context, NULL, p->stack);
    *out = p;
    return SBP_OK;
}

sbp_status sbp_pattern_next(sbp_matches *matches, const sbp_pattern *pattern, sbp_error *err)
{
    const sbp_bytes text = matches->text;
    size_t steps = LEAST_STEPS + STEPS_PER_BYTE * text.size;
    /* An empty match may not touch the match before it. */
    uint32_t options = PCRE2_NO_UTF_CHECK | (matches->has_match ? PCRE2_NOTEMPTY_ATSTART : 0);
    int code = PCRE2_ERROR_NOMATCH;
    if (matches->stop < text.size) {
        pcre2_set_match_limit(pattern->context, steps < UINT32_MAX ? (uint32_t)steps : UINT32_MAX);
        code = (pattern->stack ? pcre2_jit_match : pcre2_match)(
            pattern->code, (PCRE2_SPTR)text.data, text.size, matches->stop, options, pattern->match,
            pattern->context);
    }
    if (code < 0 && code != PCRE2_ERROR_NOMATCH)
        return describe(code, err);
    const size_t *found = pcre2_get_ovector_pointer(pattern->match);
    matches->has_match = code >= 0;
    matches->start = matches->has_match ? found[0] : text.size;
    matches->stop = matches->has_match ? found[1] : text.size;
    return SBP_OK;
}
