/* All that the kernels use beyond plain CUDA C++: launching, dynamic shared memory, copies into it,
 * two approximations, and two tensor-core instructions. The tests' stand-in has a header of the
 * same name, and so runs the same kernels on the host. */
#ifndef SBP_DEVICE_CUDA_PLATFORM_CUH
#define SBP_DEVICE_CUDA_PLATFORM_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <stdint.h>

/* A kernel's argument that lies in staging memory; or NULL. */
struct staged_list {
    const int32_t *at;
};

template <typename... Parameters>
cudaError_t queue_kernel(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                         size_t shared_bytes, cudaStream_t stream, Parameters... arguments)
{
    void *addresses[] = {&arguments...};
    return cudaLaunchKernel(reinterpret_cast<const void *>(kernel), blocks, threads, addresses,
                            shared_bytes, stream);
}

__device__ inline void *dynamic_shared_memory()
{
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

/* cp.async: starts a copy of 16 aligned bytes to shared memory, which passes no register. Where
 * they do not exist, it writes zeros and reads nothing. */
__device__ inline void start_copy(void *to, const void *from, bool exists = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))),
                   "l"(__cvta_generic_to_global(from)), "r"(exists ? 16 : 0)
                 : "memory");
}

/* Those that this thread has started. */
__device__ inline void finish_copies()
{
    asm volatile("cp.async.wait_all;" : : : "memory");
}

/* Each is one instruction, within two units of the last place. What would be subnormal is 0. */
__device__ inline float fast_exp2(float x)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float fast_reciprocal(float x)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Two values in one register, the first in its low half. The last argument gives the type. */
__device__ inline uint32_t pair_of(float low, float high, const __half *)
{
    uint32_t bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

__device__ inline uint32_t pair_of(float low, float high, const __nv_bfloat16 *)
{
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

/* ldmatrix: lanes 8 i to 8 i + 7 give the rows of matrix i, which is 8 by 8 halves in shared
 * memory. Lane l gets elements 2 (l % 4) and the next of row l / 4 of each, or of its transpose. */
template <bool TRANSPOSED> __device__ inline void load_matrices(uint32_t (&out)[4], const void *row)
{
    auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
}

/* mma.m16n8k16: c (16, 8) += a (16, 16) b (16, 8), summed in fp32. The last argument gives the
 * type. */
#define SBP_DEFINE_MMA(type, name)                                                                 \
    __device__ inline void multiply_add(float(&c)[4], const uint32_t(&a)[4], uint32_t b0,          \
                                        uint32_t b1, const type *)                                 \
    {                                                                                              \
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32 "                \
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                     : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));              \
    }

SBP_DEFINE_MMA(__half, "f16")
SBP_DEFINE_MMA(__nv_bfloat16, "bf16")

#endif
