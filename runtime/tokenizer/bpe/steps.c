#include "runtime/tokenizer/bpe/steps.h"

#include <utf8proc.h>

/* Real steps write under 10 bytes for each of the text's. A chain of them could double it again and
 * again. */
enum { MOST_GROWTH = 256, SHORT_TEXT_BYTES = 16 };

/* NFC changes no text whose characters are all below U+0300, which starts with this byte. */
enum { FIRST_COMBINING_BYTE = 0xcc };

typedef struct {
    sbp_text_steps *steps;
    sbp_part_taker *take;
    void *context;
    size_t bytes_left; /* that may be written; 0 once that was too few */
    sbp_error *err;
} steps_run;

/* Room for `size` more bytes. */
static char *reserve(sbp_step_buffer *buffer, sbp_arena *arena, size_t size)
{
    if (!buffer->data || buffer->size + size > buffer->capacity) {
        size_t capacity = 2 * (buffer->size + size) + 1;
        char *data = sbp_alloc(arena, capacity, 1);
        if (buffer->data)
            memcpy(data, buffer->data, buffer->size);
        *buffer = (sbp_step_buffer){.data = data, .size = buffer->size, .capacity = capacity};
    }
    return buffer->data + buffer->size;
}

static bool spend(steps_run *run, size_t size)
{
    run->bytes_left -= size < run->bytes_left ? size : run->bytes_left;
    return run->bytes_left > 0;
}

static void put(steps_run *run, sbp_text_step *step, const char *text, size_t size)
{
    if (!spend(run, size))
        return;
    memcpy(reserve(&step->output, run->steps->arena, size), text, size);
    step->output.size += size;
}

static sbp_status put_composed(steps_run *run, sbp_text_step *step, const char *text, size_t size)
{
    enum { MOST_CODES_PER_BYTE = 2 };
    const utf8proc_option_t options = UTF8PROC_STABLE | UTF8PROC_COMPOSE;
    size_t room = MOST_CODES_PER_BYTE * size;
    void *codes = reserve(&step->codes, run->steps->arena, (room + 1) * sizeof(int32_t));
    utf8proc_ssize_t count = utf8proc_decompose((const uint8_t *)text, (utf8proc_ssize_t)size,
                                                codes, (utf8proc_ssize_t)room, options);
    if (count < 0 || (size_t)count > room || (count = utf8proc_reencode(codes, count, options)) < 0)
        return SBP_BAD_INPUT(run->err, "utf8proc cannot bring a text to NFC");
    put(run, step, codes, (size_t)count);
    return SBP_OK;
}

/* No ASCII character joins the one before it, so only the stretches between them are looked at. */
static sbp_status compose(steps_run *run, sbp_text_step *step, sbp_bytes text)
{
    size_t done = 0;
    for (size_t at = 0; at < text.size; at++) {
        if ((unsigned char)text.data[at] < FIRST_COMBINING_BYTE)
            continue;
        size_t start = at ? sbp_character_before(text.data, at) : 0;
        while (at < text.size && (text.data[at] & 0x80))
            at++;
        put(run, step, text.data + done, start - done);
        SBP_TRY(put_composed(run, step, text.data + start, at - start));
        done = at;
    }
    put(run, step, text.data + done, text.size - done);
    return SBP_OK;
}

static void prepend(steps_run *run, sbp_text_step *step, sbp_text_part part)
{
    if ((part.is_first || !step->only_first) &&
        !(step->only_if_absent && sbp_bytes_begin(part.text, step->text)))
        put(run, step, step->text, strlen(step->text));
    put(run, step, part.text.data, part.text.size);
}

static sbp_status replace(steps_run *run, sbp_text_step *step, sbp_bytes text)
{
    sbp_matches matches = {.text = text};
    size_t size = strlen(step->text);
    do {
        size_t done = matches.stop;
        SBP_TRY(sbp_pattern_next(&matches, step->pattern, run->err));
        put(run, step, text.data + done, matches.start - done);
        put(run, step, step->text, matches.has_match ? size : 0);
    } while (matches.has_match);
    return SBP_OK;
}

/* The printable characters of Latin-1 stand for themselves. The other 68 bytes take the characters
 * from U+0100 on, in order. */
static unsigned spelling_of(unsigned byte)
{
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7f && byte <= 0xa0)
        return 0x121 + (byte - 0x7f);
    return byte == 0xad ? 0x143 : byte;
}

static void spell_bytes(steps_run *run, sbp_text_step *step, sbp_bytes text)
{
    char *out = reserve(&step->output, run->steps->arena, 2 * text.size);
    size_t size = 0;
    for (size_t i = 0; i < text.size; i++) {
        unsigned code = spelling_of((unsigned char)text.data[i]);
        if (code >= 0x80)
            out[size++] = (char)(0xc0 | code >> 6);
        out[size++] = (char)(code >= 0x80 ? 0x80 | (code & 0x3f) : code);
    }
    step->output.size = size;
    spend(run, size);
}

sbp_bytes sbp_bytes_unspell(sbp_arena *arena, const char *token)
{
    char *out = sbp_alloc(arena, strlen(token) + 1, 1);
    size_t size = 0;
    for (const char *at = token; *at; at += sbp_character_size(at)) {
        int32_t code = 0;
        unsigned byte = 0;
        utf8proc_iterate((const uint8_t *)at, -1, &code);
        while (byte < 256 && spelling_of(byte) != (unsigned)code)
            byte++;
        if (byte == 256)
            return (sbp_bytes){token, strlen(token)};
        out[size++] = (char)byte;
    }
    return (sbp_bytes){out, size};
}

static sbp_status run_from(steps_run *run, int index, sbp_text_part part);

/* A split sees the text as stretches, each a match or not. Those that have joined wait here. */
typedef struct {
    int index; /* of the step */
    sbp_text_part whole;
    size_t start, stop;
    bool ends_in_match;
} waiting_part;

static sbp_status hand_on(steps_run *run, waiting_part *w)
{
    size_t start = w->start;
    w->start = w->stop;
    if (w->ends_in_match && run->steps->list.at[w->index].behavior == SBP_MATCH_REMOVED)
        return SBP_OK;
    return run_from(run, w->index + 1, sbp_text_part_of(w->whole, start, w->stop));
}

static bool joins(sbp_match_behavior behavior, bool follows_match, bool is_match)
{
    return (behavior == SBP_MATCH_WITH_PREVIOUS && is_match && !follows_match) ||
           (behavior == SBP_MATCH_WITH_NEXT && follows_match && !is_match) ||
           (behavior == SBP_MATCH_CONTIGUOUS && follows_match == is_match);
}

static sbp_status add_stretch(steps_run *run, waiting_part *w, size_t stop, bool is_match)
{
    if (!joins(run->steps->list.at[w->index].behavior, w->ends_in_match, is_match))
        SBP_TRY(hand_on(run, w));
    w->stop = stop;
    w->ends_in_match = is_match;
    return SBP_OK;
}

static sbp_status split(steps_run *run, int index, sbp_text_part part)
{
    const sbp_text_step *step = &run->steps->list.at[index];
    sbp_matches matches = {.text = part.text};
    waiting_part w = {.index = index, .whole = part};
    do {
        SBP_TRY(sbp_pattern_next(&matches, step->pattern, run->err));
        if (matches.start > w.stop)
            SBP_TRY(add_stretch(run, &w, matches.start, step->is_inverted));
        if (matches.has_match)
            SBP_TRY(add_stretch(run, &w, matches.stop, !step->is_inverted));
    } while (matches.has_match);
    return hand_on(run, &w);
}

static sbp_status run_from(steps_run *run, int index, sbp_text_part part)
{
    if (part.text.size == 0)
        return SBP_OK;
    if (index == run->steps->list.count)
        return run->take(run->context, part, run->err);
    sbp_text_step *step = &run->steps->list.at[index];
    step->output.size = 0;
    switch (step->kind) {
    case SBP_TEXT_SPLIT:
        return split(run, index, part);
    case SBP_TEXT_COMPOSE:
        SBP_TRY(compose(run, step, part.text));
        break;
    case SBP_TEXT_PREPEND:
        prepend(run, step, part);
        break;
    case SBP_TEXT_REPLACE:
        SBP_TRY(replace(run, step, part.text));
        break;
    case SBP_TEXT_SPELL_BYTES:
        spell_bytes(run, step, part.text);
        break;
    }
    if (run->bytes_left == 0)
        return SBP_BAD_INPUT(run->err, "its steps make a text over %d times as long", MOST_GROWTH);
    part.text = (sbp_bytes){step->output.data, step->output.size};
    return run_from(run, index + 1, part);
}

sbp_status sbp_steps_run(sbp_text_steps *steps, sbp_text_part part, sbp_part_taker *take,
                         void *context, sbp_error *err)
{
    steps_run run = {.steps = steps,
                     .take = take,
                     .context = context,
                     .bytes_left = MOST_GROWTH * (part.text.size + SHORT_TEXT_BYTES),
                     .err = err};
    return run_from(&run, 0, part);
}

bool sbp_steps_have(const sbp_text_steps *steps, sbp_text_step_kind kind)
{
    for (int i = 0; i < steps->list.count; i++)
        if (steps->list.at[i].kind == kind)
            return true;
    return false;
}
