/* Rank 0 plans, or reads the plan file, and broadcasts it as that file's text. Setting up goes in
 * stages that are each local, and the ranks agree on how a stage went before the next collective.
 */
#include <stdlib.h>
#include <string.h>

#include "formats/plan_file.h"
#include "runtime/checkpoint/checkpoint.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/sameness.h"
#include "runtime/weights.h"

typedef struct {
    sbp_arena *arena, *scratch;
    sbp_comm *comm;
    const sbp_config *config;
    sbp_trainer_options options;
    double started_s;
    const char *checkpoint; /* to resume, or NULL */
    sbp_host host;
    sbp_bytes text; /* of the plan file */
    sbp_trainer *trainer;
} setup;

/* Rank 0's device stands for all, with the least memory that any rank has and the most that is in
 * use. */
static sbp_status survey(setup *s, sbp_error *err)
{
    const sbp_comm *comm = s->comm;
    int64_t most[2] = {0};
    sbp_comm_capacity(comm, &most[0], &most[1]);
    most[0] = -most[0];
    SBP_TRY(sbp_mpi_check(MPI_Allreduce(MPI_IN_PLACE, most, 2, MPI_INT64_T, MPI_MAX, comm->world),
                          "comparing memory", err));
    s->host =
        (sbp_host){comm->nodes, comm->ranks / comm->nodes, -most[0], .reserved_bytes = most[1]};
    if (comm->device->gpu)
        snprintf(s->host.gpu, sizeof s->host.gpu, "%s", comm->device->gpu);
    sbp_cpu_share_cores(comm->neighbours);
    return sbp_comm_broadcast(s->comm, &s->host, sizeof s->host, err);
}

sbp_transport_kind sbp_config_transport(const sbp_config *config)
{
    static const sbp_transport_kind by_device[] = {SBP_TRANSPORT_AUTO, SBP_TRANSPORT_MPI,
                                                   SBP_TRANSPORT_NCCL};
    return by_device[sbp_config_integer(config, "device", 0)];
}

static sbp_status check_device(const setup *s, sbp_error *err)
{
    bool is_gpu = s->comm->device->gpu != NULL;
    if (sbp_config_transport(s->config) == (is_gpu ? SBP_TRANSPORT_MPI : SBP_TRANSPORT_NCCL))
        return SBP_BAD_INPUT(err,
                             "%s: the device is %s, and these ranks are on %s; make them with "
                             "sbp_config_transport()",
                             sbp_config_where(s->config, "device"), is_gpu ? "cpu" : "cuda",
                             is_gpu ? "GPUs" : "CPUs");
    if (s->comm->unused_gpu &&
        sbp_config_integer(s->config, "train.precision", SBP_FP32) != SBP_FP32)
        return SBP_BAD_INPUT(err, "%s: half precision needs GPUs, and %s",
                             sbp_config_where(s->config, "train.precision"), s->comm->unused_gpu);
    return SBP_OK;
}

static sbp_status search(setup *s, sbp_error *err)
{
    sbp_plan *plan = NULL;
    const sbp_plan_input input = {s->config, .host = &s->host};
    sbp_status status = sbp_plan_find(&plan, sbp_arena_child(s->scratch), &input, err);
    if (status == SBP_ERR_INFEASIBLE) {
        sbp_findings *findings = NULL;
        SBP_TRY(sbp_find_conflicts(&findings, s->scratch, &input, err));
        return findings->list.count ? sbp_findings_raise(findings, err) : status;
    }
    SBP_TRY(status);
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

static bool name_one_folder(const char *a, const char *b)
{
    for (; *a && *a == *b; a++)
        b++;
    return !a[strspn(a, "/")] && !b[strspn(b, "/")];
}

static sbp_status find_checkpoint(setup *s, sbp_error *err)
{
    const char *save = s->options.save_folder;
    const char *resume = s->options.resume_folder;
    s->scratch = sbp_arena_child(s->arena);
    SBP_TRY(sbp_version_check(s->options.version, "SBP_TRAINER_OPTIONS_INIT", err));
    if (save && !*save)
        return SBP_BAD_INPUT(err, "the folder to save in has no name; give one, or NULL");
    SBP_TRY(check_device(s, err));
    SBP_TRY(sbp_config_check_supported(s->config, err));
    SBP_TRY(sbp_resolve_t5(&(sbp_t5){0}, &(const char *){NULL}, s->scratch, s->config, err));
    if (sbp_config_integer(s->config, "train.attention", 0))
        return SBP_BAD_INPUT(
            err,
            "%s: plain attention is for planning other frameworks' runs; remove train.attention",
            sbp_config_where(s->config, "train.attention"));
    SBP_TRY(sbp_feed_check(s->config, err));
    s->checkpoint = resume ? sbp_folder_find(s->scratch, resume) : NULL;
    if (resume && !s->checkpoint && (!save || !name_one_folder(save, resume)))
        return SBP_BAD_INPUT(err,
                             "%s holds no checkpoint; give a folder that --save wrote, or for "
                             "weights alone set model.from",
                             resume);
    return s->checkpoint ? sbp_checkpoint_check(s->checkpoint, s->config, s->scratch, err) : SBP_OK;
}

static sbp_status find_plan(setup *s, sbp_error *err)
{
    if (s->comm->rank != 0)
        return SBP_OK;
    return s->options.plan_path
               ? sbp_file_read(&s->text, s->scratch, s->options.plan_path, SBP_MOST_FILE_BYTES, err)
               : search(s, err);
}

static sbp_status make_room(setup *s, sbp_error *err)
{
    (void)err;
    if (s->comm->rank != 0)
        s->text.data = sbp_alloc(s->scratch, s->text.size, 1);
    return SBP_OK;
}

static void read_settings(sbp_trainer *trainer, const setup *s)
{
    const sbp_config *config = s->config;
    const sbp_setting *betas = sbp_config_get(config, "train.optimizer.betas");
    const char *save = s->options.save_folder;
    trainer->lr = (sbp_lr_schedule){
        (sbp_lr_type)sbp_config_integer(config, "train.schedule.type", SBP_LR_CONSTANT),
        sbp_config_number(config, "train.optimizer.lr", 1e-3),
        sbp_config_integer(config, "train.schedule.warmup_steps", 0),
        sbp_config_integer(config, "train.steps", 10)};
    trainer->last_step =
        sbp_min(trainer->lr.steps, s->options.stop_after > 0 ? s->options.stop_after : INT64_MAX);
    trainer->stop = s->options.stop;
    trainer->save_folder = save ? sbp_print(s->arena, "%s", save) : NULL;
    trainer->keep = sbp_config_integer(config, "train.keep", 2);
    trainer->save_every = sbp_config_integer(config, "train.save_every", 0);
    trainer->validate_every = sbp_config_integer(config, "train.validate_every", 100);
    trainer->clip_norm = sbp_config_number(config, "train.optimizer.clip_norm", 1);
    trainer->time_limit_s = sbp_config_number(config, "train.time_limit", 0);
    trainer->started_s = s->started_s;
    /* Until a save has been timed: 12 bytes a parameter, to a slow disk. */
    trainer->pause_s =
        save ? 12 * (double)sbp_graph_parameter_count(trainer->plan->request.graph) / 100e6 : 0;
    const sbp_graph *graph = trainer->plan->request.graph;
    if (graph->tensors.at[sbp_graph_find(graph, "shared.weight")].dtype == SBP_FP16)
        trainer->scale = (sbp_loss_scale){true, SBP_FIRST_SCALE_EXPONENT, 0};
    trainer->executor.seed = (uint64_t)sbp_config_integer(config, "train.seed", 0);
    bool is_adam = sbp_config_integer(config, "train.optimizer.type", 0);
    trainer->executor.optimizer =
        (sbp_adamw){.beta = {betas ? betas->number[0] : 0.9, betas ? betas->number[1] : 0.999},
                    .eps = sbp_config_number(config, "train.optimizer.eps", 1e-8),
                    .weight_decay = sbp_config_number(config, "train.optimizer.weight_decay",
                                                      is_adam ? 0 : 0.01),
                    .decays_gradient = is_adam};
}

static void warn_of_slips(const setup *s)
{
    sbp_plan *plan = s->trainer->plan;
    const sbp_setting *from = sbp_config_get(s->config, "model.from");
    const char *pieces = from ? sbp_path_beside(s->scratch, from->text, "spiece.model") : NULL;
    if (!s->trainer->save_folder && (s->trainer->save_every || s->trainer->time_limit_s > 0))
        sbp_plan_warn(plan, "nothing will be saved; add --save DIR");
    if (s->comm->unused_gpu)
        sbp_plan_warn(plan, sbp_print(s->scratch,
                                      "training on CPUs, though there is an NVIDIA driver: %s",
                                      s->comm->unused_gpu));
    if (s->options.resume_folder && !s->checkpoint)
        sbp_plan_warn(plan,
                      sbp_print(s->scratch, "%s holds no checkpoint yet, so the run starts anew",
                                s->options.resume_folder));
    if (s->trainer->feed.tokenizer.is_bytes && pieces && sbp_path_exists(pieces))
        sbp_plan_warn(plan, sbp_print(s->scratch,
                                      "the text is read as bytes; for the model's own tokenizer, "
                                      "set data.tokenizer to %s",
                                      pieces));
}

static sbp_t5_batch step_sizes(const sbp_request *request)
{
    const sbp_tensor *tensors = request->graph->tensors.at;
    const int64_t *source = tensors[sbp_graph_find(request->graph, "input_ids")].shape.extent;
    const int64_t *target = tensors[sbp_graph_find(request->graph, "labels")].shape.extent;
    return (sbp_t5_batch){source[0] * request->accumulation, source[1], target[1],
                          .precision = SBP_FP32};
}

static sbp_status load(setup *s, sbp_error *err)
{
    sbp_trainer *trainer = s->trainer = SBP_NEW(s->arena, sbp_trainer, 1);
    sbp_t5 model;
    const char *doubt = NULL; /* the plan has it among its warnings */
    trainer->arena = s->arena;
    if (s->options.plan_path && s->comm->rank != 0)
        SBP_TRY(sbp_plan_compare_copy(s->scratch, s->options.plan_path, s->text, err));
    sbp_plan_input input = {s->config, .host = &s->host,
                            .plan_file =
                                s->options.plan_path ? s->options.plan_path : "rank 0's plan",
                            .is_own_plan = !s->options.plan_path};
    SBP_TRY(sbp_plan_read(&trainer->plan, s->arena, input, s->text, err));
    SBP_TRY(sbp_resolve_t5(&model, &doubt, s->scratch, s->config, err));
    model.dense_act_fn = sbp_print(s->arena, "%s", model.dense_act_fn);
    SBP_TRY(sbp_feed_open(&trainer->feed, s->arena, s->config, &model,
                          step_sizes(&trainer->plan->request), s->comm->rank == 0, err));
    SBP_TRY(sbp_executor_prepare(&trainer->executor, s->arena, s->comm, trainer->plan,
                                 &trainer->feed.batch, err));
    read_settings(trainer, s);
    if (s->options.traced_steps > 0)
        trainer->trace = sbp_trace_of(s->arena, s->comm, trainer->plan, s->options.traced_steps);
    warn_of_slips(s);
    return s->checkpoint
               ? sbp_checkpoint_restore(trainer, s->checkpoint, s->scratch, err)
               : sbp_weights_load(&trainer->executor, trainer->plan, s->config, s->scratch, err);
}

static sbp_status claim_folder(setup *s, sbp_error *err)
{
    const char *folder = s->options.save_folder;
    return folder && s->comm->rank == 0 ? sbp_folder_claim(s->arena, folder, s->checkpoint, err)
                                        : SBP_OK;
}

static sbp_status share_folder(setup *s, sbp_error *err)
{
    const char *folder = s->options.save_folder;
    return folder && s->comm->rank != 0 ? sbp_folder_check_shared(s->scratch, folder, err) : SBP_OK;
}

static sbp_status run_stage(setup *s, sbp_status (*stage)(setup *, sbp_error *), sbp_error *err)
{
    sbp_status status;
    SBP_GUARD(status, s->arena, err, stage(s, err));
    return sbp_comm_agree(s->comm, status, err);
}

static sbp_status set_up(setup *s, sbp_error *err)
{
    SBP_TRY(sbp_ranks_compare(s->comm, s->config, &s->options, err));
    SBP_TRY(survey(s, err));
    SBP_TRY(run_stage(s, find_checkpoint, err));
    SBP_TRY(run_stage(s, find_plan, err));
    SBP_TRY(sbp_comm_broadcast(s->comm, &s->text.size, sizeof s->text.size, err));
    SBP_TRY(run_stage(s, make_room, err));
    SBP_TRY(sbp_comm_broadcast(s->comm, (void *)s->text.data, s->text.size, err));
    SBP_TRY(run_stage(s, load, err));
    SBP_TRY(
        sbp_comm_agree_on(s->comm, SBP_OK, (uint64_t)s->trainer->steps_done, "checkpoints", err));
    SBP_TRY(run_stage(s, claim_folder, err));
    SBP_TRY(run_stage(s, share_folder, err));
    sbp_arena_free(s->scratch);
    SBP_TRY(sbp_executor_connect(&s->trainer->executor, err));
    return sbp_comm_wait(s->comm, err);
}

sbp_status sbp_trainer_create(sbp_trainer **out, sbp_comm *comm, const sbp_config *config,
                              const sbp_trainer_options *options, sbp_error *err)
{
    setup s = {sbp_arena_create(), .comm = comm, .config = config,
               .options = options ? *options : (sbp_trainer_options)SBP_TRAINER_OPTIONS_INIT,
               .started_s = MPI_Wtime()};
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
