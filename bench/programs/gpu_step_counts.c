/* Counts what one training step asks of a GPU, on the stand-in and without doing the work:
 * launches, and the bytes that kernels other than products and attention must read and write.
 * usage: SBP_GPU_MODULE=build/tests/libfake_gpu_module.so build/bin/gpu_step_counts CONFIG */
#include <stdio.h>

#include "runtime/trainer.h"
#include "tests/fake_gpu/fake.h"

enum { ELEMENTWISE, OPTIMIZER, OTHER, KINDS };
enum { MOST_LAUNCHES = 1400, MOST_GIGABYTES = 14 };

static sbp_device real[SBP_FLOAT_TYPES];
static int64_t moved_bytes[KINDS];

static int64_t width(const sbp_device *dev)
{
    return sbp_dtype_bytes(dev->dtype);
}

static int64_t gradient_bytes(const sbp_device *dev, sbp_gradient g)
{
    return g.data ? (g.is_fp32 ? 4 : width(dev)) * (1 + g.adds) : 0;
}

static void chain(const sbp_device *dev, const sbp_chain *c)
{
    int passes = c->inputs;
    for (int l = 0; l < c->links; l++)
        passes += c->link[l].is_stored;
    moved_bytes[ELEMENTWISE] += passes * c->elements * width(dev);
    real[dev->dtype].chain(dev, c);
}

static void accumulate(const sbp_device *dev, float *total, const void *x, bool adds, int64_t n)
{
    moved_bytes[OPTIMIZER] += n * (width(dev) + (adds ? 8 : 4));
    real[dev->dtype].accumulate(dev, total, x, adds, n);
}

static void add_squares(const sbp_device *dev, float *total, const sbp_trained *list, int count)
{
    for (int i = 0; i < count; i++)
        moved_bytes[OPTIMIZER] += 4 * list[i].elements;
    real[dev->dtype].add_squares(dev, total, list, count);
}

static void adamw(const sbp_device *dev, const sbp_trained *list, int count,
                  const sbp_optimizer *settings)
{
    for (int i = 0; i < count; i++)
        moved_bytes[OPTIMIZER] += (28 + (list[i].narrow ? width(dev) : 0)) * list[i].elements;
    real[dev->dtype].adamw(dev, list, count, settings);
}

static void normalise(const sbp_device *dev, void *out, const sbp_norm *norm)
{
    moved_bytes[OTHER] += 2 * norm->rows.rows * norm->rows.columns * width(dev);
    real[dev->dtype].norm(dev, out, norm);
}

static void norm_backward(const sbp_device *dev, sbp_gradient dx, sbp_gradient dgain,
                          const void *dy, const sbp_norm *norm)
{
    moved_bytes[OTHER] +=
        norm->rows.rows * norm->rows.columns * (2 * width(dev) + gradient_bytes(dev, dx));
    real[dev->dtype].norm_backward(dev, dx, dgain, dy, norm);
}

/* With the maximum and the sum before it, the logits are passed four times. */
static void logits_backward(const sbp_device *dev, void *dx, const float *dsum,
                            const float *dpicked, const void *x, const float *shift,
                            const int32_t *labels, sbp_rows rows)
{
    moved_bytes[OTHER] += 4 * rows.rows * rows.columns * width(dev);
    real[dev->dtype].logits_backward(dev, dx, dsum, dpicked, x, shift, labels, rows);
}

/* With the lookup before it, and as if no id came twice. */
static void lookup_backward(const sbp_device *dev, sbp_gradient dtable, const void *dy,
                            const int32_t *ids, sbp_lookup lookup)
{
    moved_bytes[OTHER] += lookup.width * (lookup.count * 3 * width(dev) +
                                          (lookup.count + (dtable.adds ? 0 : lookup.rows)) *
                                              gradient_bytes(dev, dtable));
    real[dev->dtype].lookup_backward(dev, dtable, dy, ids, lookup);
}

static void watch(sbp_device *dev)
{
    real[dev->dtype] = *dev;
    dev->chain = chain;
    dev->accumulate = accumulate;
    dev->add_squares = add_squares;
    dev->adamw = adamw;
    dev->norm = normalise;
    dev->norm_backward = norm_backward;
    dev->logits_backward = logits_backward;
    dev->lookup_backward = lookup_backward;
}

static sbp_status count(sbp_trainer *trainer, sbp_error *err)
{
    sbp_metrics metrics;
    for (int t = 0; t < SBP_FLOAT_TYPES; t++)
        watch((sbp_device *)trainer->executor.comm->device->of_type[t]);
    fake_gpu.kernels = fake_gpu.products = fake_gpu.copies = 0;
    SBP_TRY(sbp_trainer_step(&metrics, trainer, err));
    printf("%ld launches: %ld products, %ld kernels, %ld copies and fills; the target is %d\n",
           fake_gpu.products + fake_gpu.kernels + fake_gpu.copies, fake_gpu.products,
           fake_gpu.kernels, fake_gpu.copies, MOST_LAUNCHES);
    printf("%.2f GB: %.2f elementwise, and %.2f in the optimizer; the target is %d\n",
           (double)(moved_bytes[ELEMENTWISE] + moved_bytes[OPTIMIZER]) / 1e9,
           (double)moved_bytes[ELEMENTWISE] / 1e9, (double)moved_bytes[OPTIMIZER] / 1e9,
           MOST_GIGABYTES);
    printf("%.2f GB more in the layers' norms, the loss and the embeddings\n",
           (double)moved_bytes[OTHER] / 1e9);
    return SBP_OK;
}

int main(int argc, char **argv)
{
    sbp_error err = {.message = "usage: gpu_step_counts CONFIG"};
    sbp_config *config = NULL;
    sbp_comm *comm = NULL;
    sbp_trainer *trainer = NULL;
    sbp_comm_options options = SBP_COMM_OPTIONS_INIT;
    options.transport = SBP_TRANSPORT_NCCL;
    fake_gpu.is_dry = true;
    MPI_Init(&argc, &argv);
    bool ran = argc == 2 && sbp_config_create(&config, argv[1], &err) == SBP_OK &&
               sbp_comm_create(&comm, MPI_COMM_SELF, &options, &err) == SBP_OK &&
               sbp_trainer_create(&trainer, comm, config, NULL, &err) == SBP_OK &&
               count(trainer, &err) == SBP_OK;
    if (!ran)
        fprintf(stderr, "%s\n", err.message);
    sbp_trainer_free(trainer);
    sbp_comm_free(comm);
    sbp_config_free(config);
    MPI_Finalize();
    return !ran;
}
