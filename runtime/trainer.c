/* Rank 0 plans, or reads the plan file, and broadcasts it as that file's text. Setting up goes in
 * stages that are each local, and the ranks agree on how a stage went before the next collective.
 */
#include "runtime/trainer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "formats/plan_file.h"
#include "runtime/weights.h"

typedef struct {
    sbp_arena *arena, *scratch;
    sbp_comm *comm;
    const sbp_config *config;
    const char *plan_path;
    sbp_host host;
    sbp_bytes text; /* of the plan file */
    sbp_trainer *trainer;
} setup;

/* The memory that rank 0 sees stands for all machines. */
static sbp_status survey(setup *s, sbp_error *err)
{
    const sbp_comm *comm = s->comm;
    int64_t used = 0;
    if (comm->device != &sbp_cpu)
        return SBP_BAD_INPUT(err, "this version trains on CPUs only; use the MPI transport");
    s->host = (sbp_host){comm->nodes, .ranks_per_node = comm->ranks / comm->nodes};
    sbp_comm_capacity(comm, &s->host.memory_bytes, &used);
    sbp_cpu_share_cores(comm->neighbours);
    return sbp_comm_broadcast(s->comm, &s->host, sizeof s->host, err);
}

static sbp_status search(setup *s, sbp_error *err)
{
    sbp_plan *plan = NULL;
    SBP_TRY(sbp_plan_find(&plan, sbp_arena_child(s->scratch),
                          &(sbp_plan_input){s->config, .host = &s->host}, err));
    char *text = NULL;
    FILE *memory = open_memstream(&text, &s->text.size);
    if (!memory)
        return SBP_OUT_OF_MEMORY(err);
    sbp_plan_write_json(memory, plan);
    bool failed = ferror(memory);
    failed |= fclose(memory) != 0;
    sbp_arena_defer(s->scratch, free, text);
    sbp_arena_free(plan->arena);
    s->text.data = text;
    return failed || !text ? SBP_OUT_OF_MEMORY(err) : SBP_OK;
}

static sbp_status find_plan(setup *s, sbp_error *err)
{
    s->scratch = sbp_arena_child(s->arena);
    SBP_TRY(sbp_config_check_supported(s->config, true, err));
    if (!sbp_config_get(s->config, "data.batch"))
        return SBP_BAD_INPUT(err,
                             "%s: there is nothing to train on; set data.batch to a safetensors "
                             "file with input_ids and labels",
                             s->config->name);
    if (s->comm->rank != 0)
        return SBP_OK;
    return s->plan_path ? sbp_file_read(&s->text, s->scratch, s->plan_path, err) : search(s, err);
}

static sbp_status make_room(setup *s, sbp_error *err)
{
    (void)err;
    if (s->comm->rank != 0)
        s->text.data = sbp_alloc(s->scratch, s->text.size, 1);
    return SBP_OK;
}

static void read_settings(sbp_trainer *trainer, const sbp_config *config)
{
    const sbp_setting *betas = sbp_config_get(config, "train.optimizer.betas");
    trainer->steps = sbp_config_integer(config, "train.steps", 10);
    trainer->clip_norm = sbp_config_number(config, "train.optimizer.clip_norm", 1);
    trainer->executor.seed = (uint64_t)sbp_config_integer(config, "train.seed", 0);
    trainer->executor.optimizer = (sbp_adamw){
        .lr = sbp_config_number(config, "train.optimizer.lr", 1e-3),
        .beta = {betas ? betas->number[0] : 0.9, betas ? betas->number[1] : 0.999},
        .eps = sbp_config_number(config, "train.optimizer.eps", 1e-8),
        .weight_decay = sbp_config_number(config, "train.optimizer.weight_decay", 0.01)};
}

static sbp_status load(setup *s, sbp_error *err)
{
    sbp_trainer *trainer = s->trainer = SBP_NEW(s->arena, sbp_trainer, 1);
    const sbp_setting *batch = sbp_config_get(s->config, "data.batch");
    sbp_t5 model;
    const char *doubt = NULL; /* the plan has it among its warnings */
    trainer->arena = s->arena;
    sbp_plan_input input = {s->config, .host = &s->host,
                            .plan_file = s->plan_path ? s->plan_path : "rank 0's plan",
                            .is_own_plan = !s->plan_path};
    SBP_TRY(sbp_plan_read(&trainer->plan, s->arena, input, s->text, err));
    SBP_TRY(sbp_resolve_t5(&model, &doubt, s->scratch, s->config, err));
    SBP_TRY(sbp_error_at(batch->where,
                         sbp_batch_read(&trainer->batch, s->arena, batch->text, &model, err), err));
    SBP_TRY(sbp_executor_prepare(&trainer->executor, s->arena, s->comm, trainer->plan,
                                 &trainer->batch, err));
    read_settings(trainer, s->config);
    return sbp_weights_load(&trainer->executor, trainer->plan, s->config, s->scratch, err);
}

static sbp_status run_stage(setup *s, sbp_status (*stage)(setup *, sbp_error *), sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, s->arena, err, stage(s, err));
    return sbp_comm_agree(s->comm, status, err);
}

static sbp_status set_up(setup *s, sbp_error *err)
{
    SBP_TRY(survey(s, err));
    SBP_TRY(run_stage(s, find_plan, err));
    SBP_TRY(sbp_comm_broadcast(s->comm, &s->text.size, sizeof s->text.size, err));
    SBP_TRY(run_stage(s, make_room, err));
    SBP_TRY(sbp_comm_broadcast(s->comm, (void *)s->text.data, s->text.size, err));
    SBP_TRY(run_stage(s, load, err));
    sbp_arena_free(s->scratch);
    return sbp_executor_connect(&s->trainer->executor, err);
}

sbp_status sbp_trainer_create(sbp_trainer **out, sbp_comm *comm, const sbp_config *config,
                              const char *plan_path, sbp_error *err)
{
    setup s = {sbp_arena_create(), .comm = comm, .config = config, .plan_path = plan_path};
    sbp_status status = set_up(&s, err);
    *out = status == SBP_OK ? s.trainer : NULL;
    if (status != SBP_OK)
        sbp_arena_free(s.arena);
    return status;
}

void sbp_trainer_free(sbp_trainer *trainer)
{
    if (trainer)
        sbp_arena_free(trainer->arena);
}

const sbp_plan *sbp_trainer_plan(const sbp_trainer *trainer)
{
    return trainer->plan;
}

int64_t sbp_trainer_steps_left(const sbp_trainer *trainer)
{
    return sbp_max(0, trainer->steps - trainer->steps_done);
}

sbp_status sbp_trainer_differentiate(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err)
{
    sbp_executor *executor = &trainer->executor;
    const sbp_device *dev = executor->comm->device;
    executor->optimizer.step = trainer->steps_done + 1;
    for (int64_t m = 0; m < trainer->plan->request.accumulation; m++)
        SBP_TRY(sbp_executor_run(executor, SBP_PHASE_MICRO_BATCH, m, err));
    SBP_TRY(sbp_executor_run(executor, SBP_PHASE_REDUCE, 0, err));
    float totals[2];
    dev->download(dev, totals, sbp_executor_buffer(executor, trainer->plan->schedule.totals),
                  sizeof totals);
    *out = (sbp_metrics){.step = executor->optimizer.step,
                         .loss = totals[0],
                         .grad_norm = sqrt((double)totals[1]),
                         .lr = executor->optimizer.lr,
                         .peak_bytes = trainer->plan->schedule.peak_bytes};
    if (!isfinite(out->loss) || !isfinite(out->grad_norm))
        return SBP_FAIL(err, SBP_ERR_DIVERGED,
                        "step %" PRId64 ": the loss is %g and the gradient norm %g; %s", out->step,
                        out->loss, out->grad_norm,
                        out->step == 1 ? "check the weights" : "lower train.optimizer.lr");
    return SBP_OK;
}

sbp_status sbp_trainer_update(const sbp_metrics *metrics, sbp_trainer *trainer, sbp_error *err)
{
    /* As torch.nn.utils.clip_grad_norm_ does it. */
    trainer->executor.optimizer.gradient_scale =
        trainer->clip_norm > 0 ? fmin(1, trainer->clip_norm / (metrics->grad_norm + 1e-6)) : 1;
    trainer->steps_done++;
    return sbp_executor_run(&trainer->executor, SBP_PHASE_UPDATE, 0, err);
}

sbp_status sbp_trainer_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err)
{
    double start = MPI_Wtime();
    SBP_TRY(sbp_trainer_differentiate(out, trainer, err));
    SBP_TRY(sbp_trainer_update(out, trainer, err));
    out->seconds = MPI_Wtime() - start;
    return SBP_OK;
}
