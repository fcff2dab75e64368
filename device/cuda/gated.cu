/* Gated units, whose two inputs lie side by side. A thread takes 16 bytes of the output at a time,
 * and so twice that of the input. */
#include "device/cuda/rows.cuh"

namespace
{

/* Calls `visit(j, unit)` for N units of a row, of which `count` exist. The others are of zeros. The
 * function is chosen once for them all. */
template <int N, typename T, typename Visit>
__device__ void each_unit(const sbp_glu &glu, const T *x, int64_t count, Visit visit)
{
    float pairs[2 * N];
    load<2 * N>(pairs, x, 2 * count);
    if (glu.is_clamped) {
#pragma unroll
        for (int j = 0; j < N; j++)
            visit(j, sbp_gated_within(glu.limit, glu.alpha, pairs[2 * j], pairs[2 * j + 1]));
        return;
    }
    with_activation(glu.activation, [&](auto f) {
#pragma unroll
        for (int j = 0; j < N; j++)
            visit(j, sbp_gated_by(decltype(f)::VALUE, pairs[2 * j], pairs[2 * j + 1]));
    });
}

template <typename T> __device__ float weight_of(const T *weights, int64_t row, bool exists)
{
    return weights && exists ? static_cast<float>(weights[row]) : 1;
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS)
    glu_kernel(T *out, const T *x, const T *weights, const sbp_glu glu, const team<T> all)
{
    constexpr int N = WIDTH<T>;
    all.each_row(glu.rows, [&](int64_t r, bool exists) {
        const float weight = weight_of(weights, r, exists);
        for (int64_t c = all.first_column(); exists && c < glu.units; c += all.stride()) {
            const int64_t at = r * glu.units + c;
            float values[N];
            each_unit<N>(glu, x + 2 * at, glu.units - c,
                         [&](int j, sbp_gated unit) { values[j] = weight * unit.value; });
            store<N>(out + at, values, glu.units - c);
        }
    });
}

template <typename T> void glu(const sbp_device *dev, void *out, const sbp_glu *units)
{
    const team<T> all(units->units);
    launch(dev, "glu", glu_kernel<T>, all.grid_for(dev, units->rows), out, units->x, units->weights,
           *units, all);
}

template <typename T>
__global__ void __launch_bounds__(MOST_THREADS)
    glu_backward_kernel(T *dx, T *dweights, const T *dy, const T *x, const T *weights,
                        const sbp_glu glu, const team<T> all)
{
    constexpr int N = WIDTH<T>;
    all.each_row(glu.rows, [&](int64_t r, bool exists) {
        const float weight = weight_of(weights, r, exists);
        float along = 0;
        for (int64_t c = all.first_column(); exists && c < glu.units; c += all.stride()) {
            const int64_t at = r * glu.units + c;
            float gradients[N];
            float pairs[2 * N];
            load<N>(gradients, dy + at, glu.units - c);
            each_unit<N>(glu, x + 2 * at, glu.units - c, [&](int j, sbp_gated unit) {
                along += gradients[j] * unit.value;
                pairs[2 * j] = weight * gradients[j] * unit.by_gate;
                pairs[2 * j + 1] = weight * gradients[j] * unit.by_up;
            });
            if (dx)
                store<2 * N>(dx + 2 * at, pairs, 2 * (glu.units - c));
        }
        if (!dweights)
            return;
        along = all.sum(along);
        if (exists && all.first_column() == 0)
            dweights[r] = static_cast<T>(along);
    });
}

template <typename T>
void glu_backward(const sbp_device *dev, void *dx, void *dweights, const void *dy,
                  const sbp_glu *units)
{
    const team<T> all(units->units);
    if (dx || dweights)
        launch(dev, "glu's gradient", glu_backward_kernel<T>, all.grid_for(dev, units->rows), dx,
               dweights, dy, units->x, units->weights, *units, all);
}

template <typename T> void bind(sbp_device *table)
{
    table->glu = glu<T>;
    table->glu_backward = glu_backward<T>;
}

} // namespace

void sbp_cuda_bind_gated(sbp_device *table)
{
    SBP_FOR_TYPE(bind, table);
}
