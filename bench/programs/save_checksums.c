/* The share of a save's time that its checksums take, for a model of t5-small's size.
 *
 *     mpirun -n 2 build/bin/save_checksums NEW_FOLDER STRATEGY
 *
 * The linker sends the save's calls for checksums through a clock, whose own time counts too.
 */
#include <stdio.h>

#include "runtime/checkpoint/checkpoint.h"

enum { SAVES = 7 };

static double summing_s;

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's --wrap gives these names */
uint64_t __real_sbp_checksum_run(const float *values, int64_t first, int64_t count);
uint64_t __wrap_sbp_checksum_run(const float *values, int64_t first, int64_t count);

uint64_t __wrap_sbp_checksum_run(const float *values, int64_t first, int64_t count)
{
    double start = MPI_Wtime();
    uint64_t sum = __real_sbp_checksum_run(values, first, count);
    summing_s += MPI_Wtime() - start;
    return sum;
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

static sbp_status time_saves(sbp_comm *comm, const char *folder, const char *strategy,
                             sbp_error *err)
{
    const char *const settings[][2] = {
        {"model",
         "{d_model: 512, d_kv: 64, d_ff: 2048, num_heads: 8, num_layers: 6, vocab_size: 32128}"},
        {"train.keep", "1"},
        {"parallel.strategy", strategy}};
    sbp_config *config = NULL;
    sbp_trainer *trainer = NULL;
    sbp_trainer_options options = SBP_TRAINER_OPTIONS_INIT;
    sbp_metrics metrics;
    options.save_folder = folder;
    SBP_TRY(sbp_config_create(&config, SBP_SOURCE_DIR "/tests/data/stored/run.yaml", err));
    for (int i = 0; i < SBP_COUNT(settings); i++)
        SBP_TRY(sbp_config_set(config, settings[i][0], settings[i][1], err));
    SBP_TRY(sbp_config_set(config, "parallel.mesh", comm->ranks == 1 ? "1" : "2", err));
    SBP_TRY(sbp_trainer_create(&trainer, comm, config, &options, err));
    SBP_TRY(sbp_trainer_step(&metrics, trainer, err));
    for (int i = 0; i < SAVES; i++, trainer->steps_done++) {
        double start = MPI_Wtime();
        summing_s = 0;
        SBP_TRY(sbp_checkpoint_save(trainer, err));
        double save_s = MPI_Wtime() - start;
        MPI_Allreduce(MPI_IN_PLACE, &summing_s, 1, MPI_DOUBLE, MPI_MAX, comm->world);
        if (comm->rank == 0)
            printf("save %.3f s, checksums %.4f s: %.1f%%\n", save_s, summing_s,
                   100 * summing_s / save_s);
    }
    sbp_trainer_free(trainer);
    sbp_config_free(config);
    return SBP_OK;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fputs("usage: save_checksums NEW_FOLDER STRATEGY\n", stderr);
        return 2;
    }
    sbp_comm *comm = NULL;
    sbp_error err;
    MPI_Init(&argc, &argv);
    if (sbp_comm_create(&comm, MPI_COMM_WORLD, NULL, &err) ||
        time_saves(comm, argv[1], argv[2], &err)) {
        fprintf(stderr, "%s\n", err.message);
        return MPI_Abort(MPI_COMM_WORLD, 1);
    }
    sbp_comm_free(comm);
    return MPI_Finalize();
}
