/* Times a schedule, by simulating one device of each stage and then the pipeline.
 *
 * A device runs one kernel at a time, and each level of links one transfer. A transfer in a
 * background stream queues for its link, and takes from the kernels only the share of its time that
 * the device cannot overlap. One in the compute stream goes at once, and holds up that queue.
 *
 * The host has a clock of its own, on which each launch takes a while. The two meet after each
 * block. */
#include "planner/schedule/schedule.h"

typedef struct {
    sbp_schedule *schedule;
    const sbp_request *request;
    double overlap, launch_ns;
    int64_t block_began, launches, host_ns;
    int64_t now;
    /* A link's queue keeps its own time, which stops while the compute stream has the link. */
    int64_t lag[SBP_MAX_LEVELS], free[SBP_MAX_LEVELS];
    int64_t *done; /* by transfer, in its link's time */
    int64_t compute_ns, stream_ns[SBP_STREAMS], exposed_ns[SBP_STREAMS]; /* of the step */
} device;

/* Returns how long the kernels are held up. */
static int64_t run_transfer(device *d, const sbp_instruction *instruction)
{
    const sbp_step *step = &instruction->route->steps.at[instruction->step];
    int link = step->level;
    if (sbp_step_is_local(step))
        return instruction->ns;
    if (instruction->stream == SBP_STREAM_COMPUTE || instruction->blocks) {
        d->lag[link] = sbp_cost_add(d->lag[link], instruction->ns);
        if (step->collective == SBP_SEND_RECEIVE && instruction->ns)
            return sbp_handover_ns(&d->request->software, &d->request->cluster.device,
                                   d->schedule->pipeline.interleave, instruction->ns);
        return sbp_uncovered_ns(instruction, d->overlap);
    }
    int64_t now = d->now - d->lag[link];
    if (instruction->action == SBP_DO_RESHARD_END)
        return sbp_max(0, d->done[instruction->transfer] - now);
    d->done[instruction->transfer] = d->free[link] =
        sbp_cost_add(sbp_max(d->free[link], now), instruction->ns);
    return instruction->ns - (int64_t)(d->overlap * (double)instruction->ns);
}

static void charge(int64_t *total, int64_t ns, int64_t repeats)
{
    *total = sbp_cost_add(*total, sbp_cost_times(ns, repeats));
}

static const sbp_instruction *next_of(const sbp_instruction *instruction,
                                      const sbp_instruction *end, bool last)
{
    while (++instruction < end)
        if (last || !instruction->once)
            return instruction;
    return NULL;
}

/* How long the device waits for its host, if a block ends with this instruction. The gather for the
 * next block is a part of this one. */
static int64_t wait_for_host(device *d, const sbp_instruction *instruction,
                             const sbp_instruction *next)
{
    d->launches += instruction->launches;
    if (next && (next->block == instruction->block || next->stream == SBP_STREAM_GATHER ||
                 (instruction->stream == SBP_STREAM_GATHER && instruction->ns)))
        return 0;
    int64_t own = d->now - d->block_began;
    int64_t ns = sbp_with_host_ns(own, (int64_t)((double)d->launches * d->launch_ns)) - own;
    d->now = d->block_began = sbp_cost_add(d->now, ns);
    d->launches = 0;
    return ns;
}

/* Runs a phase for the last micro-batch, or for each of the `repeats` before it. Forward includes
 * its sending, and backward its receiving. */
static int64_t run_phase(device *d, const sbp_chunk *chunk, sbp_phase phase, bool last,
                         int64_t repeats)
{
    int first = chunk->phase_start[phase == SBP_PHASE_BACKWARD ? SBP_PHASE_AWAIT : phase];
    int stop = chunk->phase_start[phase == SBP_PHASE_FORWARD ? SBP_PHASE_AWAIT : phase + 1];
    int64_t start = d->block_began = d->now;
    const sbp_instruction *end = d->schedule->instructions.at + stop;
    for (int i = first; i < stop; i++) {
        sbp_instruction *instruction = &d->schedule->instructions.at[i];
        if (instruction->once && !last)
            continue;
        int64_t ns = instruction->route ? run_transfer(d, instruction) : instruction->ns;
        d->now = sbp_cost_add(d->now, ns);
        int64_t waited_ns =
            d->launch_ns > 0 ? wait_for_host(d, instruction, next_of(instruction, end, last)) : 0;
        charge(&d->compute_ns, waited_ns, repeats);
        charge(&d->host_ns, waited_ns, repeats);
        instruction->took_ns[last] = ns + waited_ns;
        if (phase == SBP_PHASE_FORWARD) /* which is the same each time */
            instruction->took_ns[0] = ns + waited_ns;
        if (instruction->route) {
            charge(&d->exposed_ns[instruction->stream], ns, repeats);
            charge(&d->stream_ns[instruction->stream], instruction->ns, repeats);
            const sbp_step *step = &instruction->route->steps.at[instruction->step];
            if (sbp_step_is_on_network(step) && step->collective != SBP_SEND_RECEIVE)
                charge(&d->schedule->network_ns, sbp_uncovered_ns(instruction, d->overlap),
                       repeats);
        } else {
            charge(&d->compute_ns, ns, repeats);
        }
        if (instruction->op >= 0)
            charge(&d->schedule->op_ns[instruction->op], ns, repeats);
    }
    return d->now - start;
}

static void run_chunk(device *d, int c, int64_t micro_batches)
{
    const sbp_chunk *chunk = &d->schedule->chunk[c];
    sbp_chunk_cost *cost = &d->schedule->chunk_cost[c];
    for (int link = 0; link < SBP_MAX_LEVELS; link++) /* the last chunk's update is not before it */
        d->free[link] = d->now - d->lag[link];
    cost->forward_ns = run_phase(d, chunk, SBP_PHASE_FORWARD, true, micro_batches);
    for (int last = 0; last < 2; last++) {
        int64_t repeats = last ? 1 : micro_batches - 1;
        cost->backward_ns[last] = run_phase(d, chunk, SBP_PHASE_BACKWARD, last, repeats);
        cost->backward_ns[last] += run_phase(d, chunk, SBP_PHASE_RETURN, last, repeats);
        cost->after_ns[last] = run_phase(d, chunk, SBP_PHASE_WEIGHTS, last, repeats);
        cost->after_ns[last] += run_phase(d, chunk, SBP_PHASE_DRAIN, last, repeats);
    }
    cost->reduce_ns = run_phase(d, chunk, SBP_PHASE_REDUCE, true, 1);
    cost->update_ns = run_phase(d, chunk, SBP_PHASE_TOTAL, true, 1);
    cost->update_ns += run_phase(d, chunk, SBP_PHASE_UPDATE, true, 1);
    if (c < d->schedule->pipeline.stages) {
        int64_t besides_ns = (int64_t)(d->request->software.constant[SBP_STEP_TIME] * 1e9);
        charge(&cost->update_ns, besides_ns, 1);
        charge(&d->compute_ns, besides_ns, 1);
        charge(&d->host_ns, besides_ns, 1);
    }
}

void sbp_schedule_time(sbp_schedule *schedule, sbp_arena *arena, const sbp_request *request)
{
    const sbp_pipeline *pipeline = &schedule->pipeline;
    sbp_arena *scratch = sbp_arena_child(arena);
    int64_t *done = SBP_NEW(scratch, int64_t, schedule->transfers);
    int64_t busiest = -1;
    schedule->serial_ns = schedule->network_ns = 0;
    for (int stream = 0; stream < SBP_STREAMS; stream++)
        schedule->stream_ns[stream] = schedule->exposed_ns[stream] = 0;
    schedule->op_ns = SBP_NEW(arena, int64_t, request->graph->ops.count);
    for (int stage = 0; stage < pipeline->stages; stage++) {
        device d = {.schedule = schedule,
                    .request = request,
                    .overlap = request->cluster.device.overlap,
                    .launch_ns = request->software.constant[SBP_HOST_TIME] * 1e9,
                    .done = done};
        for (int c = stage; c < sbp_pipeline_chunks(pipeline); c += pipeline->stages)
            run_chunk(&d, c, request->accumulation);
        int64_t traffic = 0;
        for (int stream = 0; stream < SBP_STREAMS; stream++) {
            charge(&traffic, d.stream_ns[stream], 1);
            charge(&schedule->stream_ns[stream], d.stream_ns[stream], 1);
            charge(&schedule->exposed_ns[stream], d.exposed_ns[stream], 1);
        }
        charge(&schedule->serial_ns, d.compute_ns + traffic, 1);
        int64_t busy =
            sbp_pipeline_busy_ns(pipeline, request->accumulation, stage, schedule->chunk_cost);
        if (busy > busiest) {
            busiest = busy;
            schedule->busiest = stage;
            schedule->compute_ns = d.compute_ns;
            schedule->host_ns = d.host_ns;
            schedule->reshard_ns = busy - d.compute_ns;
            schedule->hidden_ns = traffic - schedule->reshard_ns;
        }
    }
    schedule->bubble_ns =
        sbp_pipeline_step_ns(scratch, pipeline, request->accumulation, schedule->chunk_cost) -
        busiest;
    schedule->compute_ns += !sbp_schedule_step_ns(schedule); /* since 0 stands for no plan */
    sbp_arena_free(scratch);
}

static int64_t queued_ns(const sbp_schedule *schedule, const int *start, bool last)
{
    int64_t ns = 0;
    for (int i = start[0]; i < start[1]; i++)
        if (schedule->instructions.at[i].action == SBP_DO_RESHARD_END)
            ns += schedule->instructions.at[i].took_ns[last];
    return ns;
}

int64_t sbp_schedule_unqueued_ns(const sbp_schedule *schedule, sbp_arena *arena,
                                 const sbp_request *request)
{
    int chunks = sbp_pipeline_chunks(&schedule->pipeline);
    sbp_chunk_cost *cost = SBP_COPY(arena, schedule->chunk_cost, chunks);
    for (int c = 0; c < chunks; c++) {
        const int *start = schedule->chunk[c].phase_start;
        cost[c].forward_ns -= queued_ns(schedule, start + SBP_PHASE_FORWARD, true);
        for (int last = 0; last < 2; last++) {
            cost[c].backward_ns[last] -= queued_ns(schedule, start + SBP_PHASE_BACKWARD, last);
            cost[c].after_ns[last] -= queued_ns(schedule, start + SBP_PHASE_WEIGHTS, last) +
                                      queued_ns(schedule, start + SBP_PHASE_DRAIN, last);
        }
        cost[c].reduce_ns -= queued_ns(schedule, start + SBP_PHASE_REDUCE, true);
    }
    return sbp_pipeline_step_ns(arena, &schedule->pipeline, request->accumulation, cost);
}
