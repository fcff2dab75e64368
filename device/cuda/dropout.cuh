/* Dropout as libsbp/base/random.h defines it, in as few instructions as its draws allow. */
#ifndef SBP_DEVICE_CUDA_DROPOUT_CUH
#define SBP_DEVICE_CUDA_DROPOUT_CUH

#include "device/cuda/kernel.cuh"

/* The draws for a run of elements that lies in one block. */
struct alignas(8) draws {
    uint32_t start, high_key;

    /* Of the run that begins `count` elements later. */
    __device__ draws after(int count) const
    {
        return {sbp_hash_start(start, count), high_key};
    }
};

struct dropping {
    uint64_t key;
    uint32_t threshold; /* 0: nothing is dropped */
    float kept;

    __device__ static bool is_one_block(int64_t first, int count)
    {
        return static_cast<uint32_t>(first) % SBP_DROPOUT_BLOCK + count <= SBP_DROPOUT_BLOCK;
    }

    __device__ draws from(int64_t first) const
    {
        uint64_t own = sbp_random(key, static_cast<uint64_t>(first) / SBP_DROPOUT_BLOCK);
        return {sbp_hash_start(static_cast<uint32_t>(own),
                               static_cast<uint32_t>(first) % SBP_DROPOUT_BLOCK),
                static_cast<uint32_t>(own >> 32)};
    }

    /* The run's first element. The hash ends by mixing its upper half into its lower, which counts
     * only if the upper half is the threshold's. So that one can stand in for it. */
    __device__ bool keeps(draws run) const
    {
        return (sbp_hash_rounds(run.start, run.high_key) ^ threshold >> 16) >= threshold;
    }

    /* A bit for each of `count` elements that is kept, wherever `index_of` says that they lie. */
    template <typename Index> __device__ uint32_t kept_apart(int count, Index index_of) const
    {
        uint32_t bits = 0;
#pragma unroll 1
        for (int i = 0; i < count; i++)
            bits |= static_cast<uint32_t>(keeps(from(index_of(i)))) << i;
        return bits;
    }
};

inline dropping dropping_of(sbp_dropout dropout)
{
    return {dropout.key, sbp_dropout_threshold(dropout.rate),
            static_cast<float>(1 / (1 - dropout.rate))};
}

#endif
