/* Running on MPI ranks: reshards and training. Link with sbp_run.
 * Every function here is collective: all ranks of the communicator call it, in the same order.
 * The _create functions succeed on all ranks or fail on all, with the same message. */
#ifndef SBP_RUN_H
#define SBP_RUN_H

#include <mpi.h>
#include <signal.h>

#include "sbp/plan.h"

typedef struct sbp_comm sbp_comm;
typedef struct sbp_reshard sbp_reshard;
typedef struct sbp_trainer sbp_trainer;

typedef enum {
    SBP_TRANSPORT_MPI,  /* moves host memory */
    SBP_TRANSPORT_NCCL, /* moves a GPU's memory */
    SBP_TRANSPORT_AUTO  /* NCCL if the ranks have GPUs */
} sbp_transport_kind;

typedef struct {
    unsigned version; /* new fields go last, and zero means the default */
    sbp_transport_kind transport;
    /* Called after each kernel, tensor and agreement, on the calling thread. Waits on MPI have no
     * limit, so a watchdog of yours can end the job when these stop. */
    void (*heartbeat)(void *context);
    void *context;
    /* These are for NCCL. */
    int keep_current_gpu; /* else a rank takes the GPU of its number on its machine */
    void *cuda_stream; /* a reshard begins after the work queued here; NULL: the default stream */
    double timeout_s;  /* of a wait, after which it aborts; 600 by default */
} sbp_comm_options;
// clang-format off
#define SBP_COMM_OPTIONS_INIT {1, SBP_TRANSPORT_MPI, NULL, NULL, 0, NULL, 0}
// clang-format on

/* The transport that the config's `device` asks for. It is local. */
SBP_API sbp_transport_kind sbp_config_transport(const sbp_config *config);

/* Works on a duplicate of `ranks`. `options` may be NULL. Free it after all that was made from it,
 * and before MPI_Finalize. */
SBP_API sbp_status sbp_comm_create(sbp_comm **out, MPI_Comm ranks, const sbp_comm_options *options,
                                   sbp_error *err);
SBP_API void sbp_comm_free(sbp_comm *comm); /* accepts NULL */

/* "CPU", or the model of this rank's GPU. It is local, and the text is borrowed. */
SBP_API const char *sbp_comm_device(const sbp_comm *comm);

/* Returns SBP_OK if `status` is SBP_OK on every rank. Otherwise every rank gets the status and the
 * message of the lowest rank that failed. */
SBP_API sbp_status sbp_comm_agree(sbp_comm *comm, sbp_status status, sbp_error *err);

/* Prepares `route`, with all its buffers, and keeps no pointer to it. Ranks outside its placements
 * call this and the functions below too. */
SBP_API sbp_status sbp_reshard_create(sbp_reshard **out, sbp_comm *comm, const sbp_route *route,
                                      sbp_error *err);
SBP_API void sbp_reshard_free(sbp_reshard *reshard); /* ends it first; accepts NULL */

/* `from` and `to` are this rank's shards, sized as sbp_shard_find() says, in the transport's kind
 * of memory. They do not overlap, and may be NULL where the rank holds nothing. They are the
 * reshard's until its end has returned; `from` is only read. Neither function allocates. Several
 * reshards may be under way at once. */
SBP_API sbp_status sbp_reshard_begin(sbp_reshard *reshard, void *to, const void *from,
                                     sbp_error *err);
SBP_API sbp_status sbp_reshard_end(sbp_reshard *reshard, sbp_error *err);

/* Runs `route` on made-up data for about `seconds` (with 0, once), and checks every element. The
 * time is the median over the runs of the slowest rank's. */
SBP_API sbp_status sbp_route_try(sbp_trial *out, sbp_comm *comm, const sbp_route *route,
                                 double seconds, sbp_error *err);

/* Measures the ranks for a few seconds. Rank 0 writes a file for cluster.from to its `out`. */
SBP_API sbp_status sbp_calibrate(FILE *out, sbp_comm *comm, sbp_error *err);

typedef struct {
    int64_t step; /* from 1 */
    double loss;
    double grad_norm; /* before clipping */
    double lr;
    double seconds;     /* without saving and validating */
    int64_t peak_bytes; /* the device memory that this rank allocated */
    int64_t samples;
    double validation_loss; /* NaN unless it was taken after this step */
    int saved;              /* a checkpoint was written after this step */
    double loss_scale;      /* in fp16; else 0 */
    int64_t skipped_lines;  /* those of the corpus that this start could not read */
    /* Of the whole run so far: windows or pairs; their inputs and labels, without padding; and the
     * passes over the data. */
    int64_t examples, tokens;
    double epochs;
    int64_t step_tokens; /* of this step alone */
    double mfu;          /* from 0 to 1 */
    double data_seconds; /* the part of `seconds` in which it waited for its batch */
    int64_t truncated_inputs, truncated_targets; /* of pairs, since this start */
    int64_t reserved[8];                         /* room for later releases */
} sbp_metrics;

typedef struct {
    unsigned version;        /* new fields go last, and zero means the default */
    const char *plan_path;   /* a plan file to run, in place of planning */
    const char *save_folder; /* for checkpoints, on a filesystem that all ranks share */
    const char
        *resume_folder; /* if it is `save_folder` and has no checkpoint, the run starts anew */
    int64_t stop_after; /* a step before train.steps at which to end */
    const volatile sig_atomic_t *stop; /* once it is not 0 on any rank, the next step is the last */
    int traced_steps;                  /* the first ones, for sbp_trainer_write_trace() */
    int evaluates;                     /* it is for sbp_trainer_evaluate(), and takes no steps */
    const sbp_graph *graph; /* to train in place of the config's model, on batches that you set */
} sbp_trainer_options;
// clang-format off
#define SBP_TRAINER_OPTIONS_INIT {1, NULL, NULL, NULL, 0, NULL, 0, 0, NULL}
// clang-format on

/* Plans, and loads the config's model and data, on the devices of `comm`. `options` may be NULL. Of
 * the arguments it keeps only `comm` and `stop`. It limits OpenMP to this rank's share of the
 * cores. Rank 0 starts a thread that reads ahead, and calls no MPI. */
SBP_API sbp_status sbp_trainer_create(sbp_trainer **out, sbp_comm *comm, const sbp_config *config,
                                      const sbp_trainer_options *options, sbp_error *err);
SBP_API void sbp_trainer_free(sbp_trainer *trainer); /* accepts NULL */

/* These are local, and what they point to is borrowed. Steps may add to the plan's warnings.
 */
SBP_API const sbp_plan *sbp_trainer_plan(const sbp_trainer *trainer);
SBP_API int64_t sbp_trainer_steps_done(const sbp_trainer *trainer);
SBP_API int64_t sbp_trainer_steps_left(const sbp_trainer *trainer);
SBP_API int sbp_trainer_is_finished(const sbp_trainer *trainer);  /* it has done train.steps */
SBP_API const char *sbp_trainer_data(const sbp_trainer *trainer); /* in words, on rank 0; else "" */
SBP_API const char *
sbp_trainer_weights(const sbp_trainer *trainer); /* their path; NULL if random */
/* On rank 0, until the next step: a line for each epoch that the last one began. Else "". */
SBP_API const char *sbp_trainer_news(const sbp_trainer *trainer);
SBP_API const char *sbp_trainer_save_folder(const sbp_trainer *trainer); /* or NULL */

/* For a trainer without a `save_folder`: once the run shows that it will take over two minutes, or
 * now if the config asks for checkpoints, it saves in a new folder in the working one. */
SBP_API sbp_status sbp_trainer_save_if_long(sbp_trainer *trainer, sbp_error *err);

/* Local. Fails if writing to `path` would replace a file of the checkpoints that it resumes or
 * saves. */
SBP_API sbp_status sbp_trainer_check_output(const sbp_trainer *trainer, const char *path,
                                            sbp_error *err);

/* Sets a parameter, whole and in fp32; or an input of your graph, in its type. An input holds until
 * it is set again, and has a step's micro-batches one after another along its batch dimension. All
 * ranks give the same values, in host memory, and each takes its shard. */
SBP_API sbp_status sbp_trainer_set(sbp_trainer *trainer, const char *name, const void *values,
                                   size_t size_bytes, sbp_error *err);

/* Gives every rank a whole parameter. */
SBP_API sbp_status sbp_trainer_get(float *out, size_t size_bytes, sbp_trainer *trainer,
                                   const char *name, sbp_error *err);

/* One optimizer step, and then the checkpoint and the validation that are due, as both are after
 * the last step. A loss or gradient norm that is not finite gives SBP_ERR_DIVERGED on every rank,
 * and is never saved. */
SBP_API sbp_status sbp_trainer_step(sbp_metrics *out, sbp_trainer *trainer, sbp_error *err);

typedef struct {
    double loss; /* the mean over the labels, without dropout or z-loss */
    int64_t labels, examples;
    int64_t truncated_inputs, truncated_targets, skipped_lines;
    double done; /* about the share of the data */
    int is_complete;
    int64_t reserved[8];
} sbp_evaluation;

/* Takes one more batch, and gives the totals so far. The data is what data.validation holds out, or
 * without that key all of it. For a graph of your own it is the inputs as they are, at any time. */
SBP_API sbp_status sbp_trainer_evaluate(sbp_evaluation *out, sbp_trainer *trainer, sbp_error *err);

/* Local, and needs no MPI. Writes the first `count` samples of a run on the config, or of its
 * evaluation, decoded. In JSON each is a line, with its tensors. Warnings go to `warnings`, which
 * may be NULL. */
SBP_API sbp_status sbp_samples_write(FILE *out, FILE *warnings, const sbp_config *config,
                                     int64_t count, int of_evaluation, sbp_format format,
                                     sbp_error *err);

/* Local, on rank 0: writes what every rank did in the traced steps so far, as a Chrome trace. */
SBP_API sbp_status sbp_trainer_write_trace(FILE *out, const sbp_trainer *trainer, sbp_error *err);

#endif
