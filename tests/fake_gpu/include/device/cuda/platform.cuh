/* Takes the place of device/cuda/platform.cuh, so that a host compiler builds the kernels. */
#ifndef SBP_TESTS_FAKE_GPU_PLATFORM_CUH
#define SBP_TESTS_FAKE_GPU_PLATFORM_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

extern "C" {
#include "tests/fake_gpu/threads.h"
}

/* NOLINTBEGIN(*-reserved-identifier,cert-dcl*): these are CUDA's names */
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ static /* blocks run one after another */
#define __launch_bounds__(...)
#define __grid_constant__
#define threadIdx fake_place.thread
#define blockIdx fake_place.block
#define blockDim fake_place.threads
#define gridDim fake_place.blocks

inline void __syncthreads()
{
    fake_meet_block();
}

inline int __ffs(int bits)
{
    return __builtin_ffs(bits);
}

/* What each lane of the warp passed. */
template <typename T> const T *of_all_lanes(unsigned mask, fake_meeting kind, const T &own)
{
    return static_cast<const T *>(fake_meet_warp(mask, kind, &own, sizeof own));
}

template <typename T> T __shfl_sync(unsigned mask, T value, int lane)
{
    return of_all_lanes(mask, FAKE_SHUFFLE, value)[lane % 32];
}

inline float __shfl_xor_sync(unsigned mask, float value, int distance)
{
    return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote)
{
    const bool *votes = of_all_lanes(mask, FAKE_BALLOT, vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; lane++)
        bits |= static_cast<unsigned>(votes[lane]) << lane;
    return bits;
}

inline bool __all_sync(unsigned mask, bool vote)
{
    return __ballot_sync(mask, vote) == mask;
}

inline void __syncwarp()
{
    __ballot_sync(~0U, true);
}

inline void __threadfence()
{
}

inline float __ldcg(const float *from)
{
    return *from;
}

inline unsigned atomicInc(unsigned *counter, unsigned last)
{
    unsigned old = *counter;
    *counter = old >= last ? 0 : old + 1;
    return old;
}
/* NOLINTEND(*-reserved-identifier,cert-dcl*) */

struct staged_list {
    const int32_t *at;
};

inline void check_argument(staged_list list)
{
    fake_check_list(list.at);
}

template <typename T> void check_argument(const T &argument)
{
    if constexpr (std::is_pointer_v<T>)
        fake_check_argument(argument);
}

template <typename... Parameters>
cudaError_t queue_kernel(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                         size_t shared_bytes, cudaStream_t stream, Parameters... arguments)
{
    auto call = [=] { kernel(arguments...); };
    static_assert(std::is_trivially_copyable_v<decltype(call)> && sizeof call <= 4096);
    (check_argument(arguments), ...);
    const fake_launch launch = {
        reinterpret_cast<const void *>(kernel),
        [](const void *own) { (*static_cast<const decltype(call) *>(own))(); }, blocks, threads,
        shared_bytes};
    return fake_queue_kernel(stream, &launch, &call, sizeof call);
}

inline void *dynamic_shared_memory()
{
    return fake_place.shared;
}

inline void start_copy(void *to, const void *from, bool exists = true)
{
    fake_start_copy(to, exists ? from : nullptr);
}

inline void finish_copies()
{
    fake_finish_copies();
}

inline float fast_exp2(float x)
{
    return x < -126 ? 0 : exp2f(x);
}

inline float fast_reciprocal(float x)
{
    return 1 / x;
}

template <typename T> uint32_t pair_of(float low, float high, const T * /*type*/)
{
    const T pair[2] = {static_cast<T>(low), static_cast<T>(high)};
    uint32_t bits = 0;
    memcpy(&bits, pair, sizeof bits);
    return bits;
}

template <bool TRANSPOSED> void load_matrices(uint32_t (&out)[4], const void *row)
{
    fake_load_matrices(out, row, TRANSPOSED);
}

template <typename T>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                  const T * /*type*/)
{
    fake_multiply_add(c, a, b0, b1, std::is_same_v<T, __nv_bfloat16>);
}

#endif
