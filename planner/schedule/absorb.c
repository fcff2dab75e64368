/* Lets backward kernels add to a gradient themselves, where their op can. A sum of two gradients
 * then happens in the older one's buffer, and a parameter's gradient goes straight to its fp32
 * buffer. The pass that did that stays in the list with its time, and has nothing left to do. */
#include "planner/schedule/schedule.h"

/* A buffer, as the walk through the instructions stands. */
typedef struct {
    int name; /* the buffer that has taken its place, or its own number */
    int mentions_left;
    int first, last; /* the instructions that have named it; -1 for none */
    bool is_fixed;   /* one of them is no kernel that could add to it */
} history;

typedef struct {
    sbp_schedule *schedule;
    history *of;
} absorbing;

static bool is_last_use(const absorbing *a, int buffer)
{
    return a->schedule->buffers.at[buffer].use == SBP_USE_WORKING && a->of[buffer].first >= 0 &&
           a->of[buffer].mentions_left == 1;
}

/* Has the kernels that write one buffer write another. */
static void redirect(const absorbing *a, int from, int to, bool accumulates, bool adds)
{
    for (int i = a->of[from].first; i <= a->of[from].last; i++) {
        sbp_instruction *kernel = &a->schedule->instructions.at[i];
        for (int input = 0; input < SBP_MAX_OPERANDS; input++) {
            if (kernel->buffer[SBP_SLOT_GRADIENTS + input] != from)
                continue;
            kernel->buffer[SBP_SLOT_GRADIENTS + input] = to;
            if (accumulates)
                kernel->accumulated |= 1U << input;
            if (adds)
                kernel->added |= 1U << input;
        }
    }
}

static bool absorb(const absorbing *a, const sbp_instruction *pass)
{
    int in = pass->buffer[SBP_SLOT_IN];
    int older = pass->buffer[SBP_SLOT_OTHER];
    int out = pass->buffer[SBP_SLOT_OUT];
    if (!is_last_use(a, in) || a->of[in].is_fixed)
        return false;
    if (pass->action == SBP_DO_ACCUMULATE) {
        redirect(a, in, out, true, pass->added);
        return true;
    }
    if (!is_last_use(a, older) || a->of[older].last >= a->of[in].first ||
        a->schedule->buffers.at[out].use != SBP_USE_WORKING)
        return false;
    redirect(a, in, older, false, true);
    a->of[out].name = older;
    a->of[older].last = a->of[in].last;
    a->of[older].mentions_left = a->of[out].mentions_left - 1;
    return true;
}

static void note_mentions(const absorbing *a, const sbp_graph *graph, int index)
{
    const sbp_instruction *instruction = &a->schedule->instructions.at[index];
    unsigned can_add = instruction->action == SBP_DO_BACKWARD
                           ? graph->ops.at[instruction->op].def->adds_gradients
                                 << SBP_SLOT_GRADIENTS
                           : 0;
    SBP_EACH_SLOT (slot, instruction) {
        history *h = &a->of[instruction->buffer[slot]];
        h->mentions_left--;
        if (h->first < 0)
            h->first = index;
        h->last = index;
        /* Where an optional input is absent, its slot is that of an output. */
        h->is_fixed |= !sbp_has(can_add, slot) || !sbp_instruction_writes(instruction, graph, slot);
    }
}

void sbp_schedule_absorb(sbp_schedule *schedule, sbp_arena *arena, const sbp_graph *graph)
{
    const absorbing a = {schedule, SBP_NEW(arena, history, schedule->buffers.count)};
    sbp_instruction *list = schedule->instructions.at;
    for (int b = 0; b < schedule->buffers.count; b++)
        a.of[b] = (history){.name = b, .first = -1, .last = -1};
    for (int i = 0; i < schedule->instructions.count; i++)
        SBP_EACH_SLOT (slot, &list[i])
            a.of[list[i].buffer[slot]].mentions_left++;
    for (int i = 0; i < schedule->instructions.count; i++) {
        int *buffer = list[i].buffer;
        SBP_EACH_SLOT (slot, &list[i])
            buffer[slot] = a.of[buffer[slot]].name;
        list[i].is_absorbed =
            (list[i].action == SBP_DO_SUM || list[i].action == SBP_DO_ACCUMULATE) &&
            absorb(&a, &list[i]);
        if (list[i].is_absorbed) {
            SBP_EACH_SLOT (slot, &list[i])
                buffer[slot] = -1;
            list[i].slots = 0;
        }
        note_mentions(&a, graph, i);
    }
}
