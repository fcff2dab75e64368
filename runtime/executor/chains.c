/* Gives the schedule's elementwise chains as little traffic as they can have. A result that only
 * its own chain reads is never written. A saved activation is made again, and not read, where the
 * chain has its input anyway. */
#include "runtime/executor/task.h"

/* An instruction has at most three inputs and two links, and a replay is one more link. */
_Static_assert(3 * SBP_LONGEST_CHAIN <= SBP_MOST_CHAIN_INPUTS &&
                   3 * SBP_LONGEST_CHAIN <= SBP_MOST_LINKS,
               "a chain of the schedule must fit one of the device");

typedef struct {
    int writer, slot; /* the instruction of a chain that makes it, or 0 */
    int chain;        /* the first instruction of that chain */
    bool is_needed;   /* in memory */
} buffer_use;

static bool chain_reads(const sbp_executor *e, int first, int buffer)
{
    for (int i = first; i < first + e->list[first].chain; i++)
        for (int slot = 0; slot < SBP_SLOTS; slot++)
            if (e->list[i].buffer[slot] == buffer &&
                !sbp_instruction_writes(&e->list[i], e->graph, slot))
                return true;
    return false;
}

static bool can_replay(const sbp_executor *e, const buffer_use *uses, int first, int writer)
{
    const sbp_instruction *maker = &e->list[writer];
    return writer && maker->action == SBP_DO_FORWARD &&
           e->graph->ops.at[maker->op].rule->inputs == 1 && uses[maker->buffer[0]].is_needed &&
           chain_reads(e, first, maker->buffer[0]);
}

/* For an instruction of the chain that starts at `first`, or with -1 of none. */
static void note_uses(const sbp_executor *e, buffer_use *uses, int index, int first)
{
    sbp_task *task = &e->tasks[index];
    for (int slot = 0; slot < SBP_SLOTS; slot++) {
        if (e->list[index].buffer[slot] < 0)
            continue;
        buffer_use *u = &uses[e->list[index].buffer[slot]];
        if (first >= 0 && sbp_instruction_writes(&e->list[index], e->graph, slot))
            *u = (buffer_use){.writer = index, .slot = slot, .chain = first};
        else if (first >= 0 && u->writer && u->chain == first)
            continue;
        else if (first >= 0 && !task->replayed && can_replay(e, uses, first, u->writer))
            task->replayed = u->writer;
        else
            u->is_needed = true;
    }
}

/* The other chains are tiled, are updates, or have an op whose kernel is no link. */
static bool has_only_links(const sbp_executor *e, int first)
{
    const sbp_instruction *head = &e->list[first];
    for (int i = first; i < first + head->chain; i++)
        if (e->tasks[i].kernel && e->tasks[i].kernel->forward)
            return false;
    return head->chain && !head->is_tiled && head->action != SBP_DO_UPDATE;
}

void sbp_chains_prepare(const sbp_executor *e, sbp_arena *arena)
{
    const sbp_schedule *schedule = &e->plan->schedule;
    const sbp_stage *stage = &schedule->stage[e->stage];
    sbp_arena *scratch = sbp_arena_child(arena);
    buffer_use *uses = SBP_NEW(scratch, buffer_use, schedule->buffers.count);
    for (int first = stage->first_instruction, stop = 0;
         first < stage->first_instruction + stage->instructions; first = stop) {
        bool is_elementwise = e->tasks[first].is_linked = has_only_links(e, first);
        stop = first + (is_elementwise ? e->list[first].chain : 1);
        for (int i = first; i < stop; i++)
            note_uses(e, uses, i, is_elementwise ? first : -1);
    }
    for (int b = 0; b < schedule->buffers.count; b++) {
        const sbp_buffer *buffer = &schedule->buffers.at[b];
        if (uses[b].writer && !uses[b].is_needed && buffer->use >= SBP_USE_ACTIVATIONS &&
            !buffer->is_result)
            e->tasks[uses[b].writer].unstored |= 1U << uses[b].slot;
    }
    sbp_arena_free(scratch);
}

/* Adds an instruction's links, of which those in the slots `unstored` stay out of memory. */
static void add_links(sbp_chain *chain, const sbp_executor *e, int index, unsigned unstored)
{
    const sbp_instruction *instruction = &e->list[index];
    const sbp_task *task = &e->tasks[index];
    const int *buffer = instruction->buffer;
    int first = chain->links;
    if (task->kernel) {
        sbp_calls_aim(e, index);
        sbp_kernel_add_links(chain, task->kernel, instruction->action != SBP_DO_FORWARD,
                             task->call);
    } else {
        sbp_chain_add(chain, (sbp_link){.kind = SBP_LINK_ADD},
                      sbp_executor_buffer(e, buffer[SBP_SLOT_OUT]),
                      sbp_executor_buffer(e, buffer[SBP_SLOT_IN]),
                      sbp_executor_buffer(e, buffer[SBP_SLOT_OTHER]));
    }
    for (int slot = 0; slot < SBP_SLOTS; slot++)
        for (int l = first; sbp_has(unstored, slot) && l < chain->links; l++)
            if (chain->link[l].out == sbp_executor_buffer(e, buffer[slot]))
                chain->link[l].is_stored = false;
}

void sbp_chains_run(const sbp_executor *e, int first, int count)
{
    const sbp_task *head = &e->tasks[first];
    const sbp_view *view = head->kernel ? &head->call->operand[0] : &head->view;
    sbp_chain chain = {.elements = sbp_view_elements(view)};
    if (head->site) {
        const sbp_packing *packing = sbp_site_packing(head->site, e->micro_batch);
        bool has_columns = view->shard.shape.dims > packing->box.shape.dims;
        chain.elements = packing->rows * (has_columns ? sbp_shard_row_length(&view->shard) : 1);
    }
    for (int i = first; i < first + count; i++) {
        const sbp_task *task = &e->tasks[i];
        if (task->replayed)
            add_links(&chain, e, task->replayed, ~0U);
        add_links(&chain, e, i, task->unstored);
    }
    head->device->chain(head->device, &chain);
}
