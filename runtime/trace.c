#include "runtime/trace.h"

#include <inttypes.h>
#include <string.h>

#include "formats/json/write.h"

enum { MOST_SPANS = 1 << 20 }; /* of all ranks and steps; about 200 MB of JSON */

static size_t step_bytes(const sbp_trace *trace)
{
    return sizeof(sbp_traced_step) + (size_t)trace->capacity * sizeof(sbp_span);
}

static sbp_traced_step *gathered_step(const sbp_trace *trace, int step, int rank)
{
    return (sbp_traced_step *)(trace->gathered +
                               ((size_t)step * (size_t)trace->comm->ranks + (size_t)rank) *
                                   step_bytes(trace));
}

sbp_trace sbp_trace_of(sbp_arena *arena, sbp_comm *comm, const sbp_plan *plan, int steps)
{
    sbp_trace trace = {.comm = comm, .most_steps = steps};
    for (int s = 0; s < plan->request.stages; s++)
        trace.capacity = sbp_max(trace.capacity,
                                 plan->schedule.stage[s].instructions * plan->request.accumulation);
    trace.capacity = sbp_min(trace.capacity, MOST_SPANS / comm->ranks / steps);
    trace.own = sbp_alloc(arena, 1, step_bytes(&trace));
    if (comm->rank == 0)
        trace.gathered = sbp_alloc(arena, (size_t)steps * (size_t)comm->ranks, step_bytes(&trace));
    return trace;
}

static int64_t ns_of(const sbp_trace *trace, double time_s)
{
    return (int64_t)((time_s - trace->origin_s) * 1e9);
}

sbp_status sbp_trace_begin_step(sbp_trace *trace, sbp_error *err)
{
    SBP_TRY(sbp_mpi_check(MPI_Barrier(trace->comm->world), "beginning a traced step", err));
    if (!trace->steps)
        trace->origin_s = MPI_Wtime();
    trace->own->spans = 0;
    return SBP_OK;
}

void sbp_trace_add(sbp_trace *trace, int instruction, int64_t micro_batch, double start_s)
{
    if (trace->own->spans < trace->capacity)
        trace->own->span[trace->own->spans] = (sbp_span){.start_ns = ns_of(trace, start_s),
                                                         .stop_ns = ns_of(trace, MPI_Wtime()),
                                                         .instruction = instruction,
                                                         .micro_batch = (int32_t)micro_batch};
    trace->own->spans++;
}

sbp_status sbp_trace_end_step(sbp_trace *trace, int64_t step, double start_s, sbp_error *err)
{
    int size = (int)step_bytes(trace);
    void *all = trace->gathered ? gathered_step(trace, trace->steps, 0) : NULL;
    trace->own->step = step;
    trace->own->start_ns = ns_of(trace, start_s);
    trace->own->stop_ns = ns_of(trace, MPI_Wtime());
    trace->steps++;
    return sbp_mpi_check(
        MPI_Gather(trace->own, size, MPI_BYTE, all, size, MPI_BYTE, 0, trace->comm->world),
        "gathering the trace", err);
}

typedef struct {
    sbp_json json;
    const sbp_plan *plan;
    int rank, stage;
    int64_t step;
} trace_writer;

static void write_microseconds(trace_writer *w, const char *key, int64_t ns)
{
    sbp_text text = sbp_text_of("%" PRId64 ".%03" PRId64, ns / 1000, ns % 1000);
    sbp_json_word(&w->json, key, text.text);
}

static void open_event(trace_writer *w, const char *phase, const char *category, const char *name,
                       int64_t ns)
{
    sbp_json_open(&w->json, NULL, '{');
    sbp_json_string(&w->json, "ph", phase);
    sbp_json_string(&w->json, "cat", category);
    sbp_json_string(&w->json, "name", name);
    sbp_json_integer(&w->json, "pid", w->rank + 1); /* viewers take 0 for the idle process */
    sbp_json_integer(&w->json, "tid", w->rank + 1);
    write_microseconds(w, "ts", ns);
}

static void close_with_arguments(trace_writer *w)
{
    sbp_json_close(&w->json, '}');
    sbp_json_close(&w->json, '}');
}

/* A transfer under way gets a track of its own. */
static void write_flight(trace_writer *w, const sbp_instruction *in, const sbp_span *span)
{
    bool begins = in->action == SBP_DO_RESHARD_BEGIN;
    sbp_text id = sbp_text_of("%" PRId64 ".%d.%d", w->step, span->micro_batch, in->transfer);
    open_event(w, begins ? "b" : "e", "transfer", sbp_transfer_text(in).text,
               begins ? span->start_ns : span->stop_ns);
    sbp_json_open(&w->json, "id2", '{');
    sbp_json_string(&w->json, "local", id.text);
    close_with_arguments(w);
}

static void write_span(trace_writer *w, const sbp_span *span)
{
    const sbp_schedule *schedule = &w->plan->schedule;
    const sbp_graph *graph = w->plan->request.graph;
    const sbp_instruction *in = &schedule->instructions.at[span->instruction];
    const char *work = sbp_schedule_work(schedule, w->stage, span->instruction);
    bool last = span->micro_batch == w->plan->request.accumulation - 1;
    int64_t predicted_ns = 0;
    sbp_text name = {0};
    for (int i = 0; i < sbp_max(1, in->chain); i++) {
        predicted_ns += in[i].took_ns[last];
        if (i > 0 && in->action == SBP_DO_UPDATE)
            continue;
        sbp_text_add(&name, "%s%s", i ? " + " : "",
                     in[i].op >= 0 ? graph->ops.at[in[i].op].def->name
                     : in->route   ? sbp_transfer_text(in).text
                                   : sbp_schedule_work(schedule, w->stage, span->instruction + i));
    }
    if (in->action == SBP_DO_RESHARD_END)
        sbp_text_add(&name, " (wait)");
    else if (in->op >= 0 && strcmp(work, "forward") != 0)
        sbp_text_add(&name, " (%s)", work);
    open_event(w, "X", work, name.text, span->start_ns);
    write_microseconds(w, "dur", span->stop_ns - span->start_ns);
    sbp_json_open(&w->json, "args", '{');
    if (in->op >= 0)
        sbp_json_string(&w->json, "op", graph->ops.at[in->op].name);
    else if (in->tensor >= 0 && (in->action != SBP_DO_UPDATE || in->chain == 1))
        sbp_json_string(&w->json, "tensor", graph->tensors.at[in->tensor].name);
    sbp_json_integer(&w->json, "micro_batch", span->micro_batch);
    write_microseconds(w, "predicted_us", predicted_ns);
    close_with_arguments(w);
    if (in->route && !sbp_step_is_local(&in->route->steps.at[in->step]))
        write_flight(w, in, span);
}

static void write_step(trace_writer *w, const sbp_traced_step *step, int64_t capacity)
{
    sbp_text name = {0};
    w->step = step->step;
    sbp_text_add(&name, "step %" PRId64 "%s", step->step,
                 step->spans > capacity ? ", of which only the start was recorded" : "");
    open_event(w, "X", "step", name.text, step->start_ns);
    write_microseconds(w, "dur", step->stop_ns - step->start_ns);
    sbp_json_close(&w->json, '}');
    for (int64_t i = 0; i < sbp_min(step->spans, capacity); i++)
        write_span(w, &step->span[i]);
}

void sbp_trace_write(FILE *out, const sbp_trace *trace, const sbp_plan *plan)
{
    trace_writer w = {.json = {.file = out, .broken_depth = 2}, .plan = plan};
    sbp_json_open(&w.json, NULL, '{');
    sbp_json_open(&w.json, "traceEvents", '[');
    for (w.rank = 0; w.rank < trace->comm->ranks; w.rank++) {
        sbp_text name = {0};
        w.stage = w.rank / sbp_mesh_devices(&plan->request.mesh);
        sbp_text_add(&name, "rank %d (stage %d)", w.rank, w.stage); /* viewers append the pid */
        open_event(&w, "M", "", "process_name", 0);
        sbp_json_open(&w.json, "args", '{');
        sbp_json_string(&w.json, "name", name.text);
        close_with_arguments(&w);
        for (int s = 0; s < trace->steps; s++)
            write_step(&w, gathered_step(trace, s, w.rank), trace->capacity);
    }
    sbp_json_close(&w.json, ']');
    sbp_json_close(&w.json, '}');
}
