/* Hopper's products by four warps together (wgmma). They read their operands from shared memory
 * once for all four, and leave each warp the band that mma would. Only code for sm_90a has them. */
#ifndef SBP_DEVICE_CUDA_WARP_GROUPS_CUH
#define SBP_DEVICE_CUDA_WARP_GROUPS_CUH

#include "device/cuda/platform.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WARP_GROUPS = true;
#define SBP_GROUP_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool HAS_WARP_GROUPS = false;
#define SBP_GROUP_ASM(...)
#endif

/* An operand lies in panels whose rows are 128 bytes, with each pack of 16 at its number xor the
 * row's, modulo 8. A panel begins at a multiple of 1,024 bytes. */
constexpr int PANEL_COLUMNS = 64;

/* `first` is where it begins, in a row whose number is a multiple of 8. */
__device__ inline uint64_t describe_panels([[maybe_unused]] const void *first, int panel_bytes)
{
    uint32_t address = 0;
#ifdef __CUDA_ARCH__
    address = static_cast<uint32_t>(__cvta_generic_to_shared(first));
#endif
    constexpr uint64_t swizzled = uint64_t{1} << 62;
    constexpr uint64_t eight_rows = uint64_t{1024 / 16} << 32;
    return swizzled | eight_rows | static_cast<uint32_t>(panel_bytes / 16) << 16 |
           (address & 0x3ffff) / 16;
}

/* What this thread has written to shared memory, the products may read after the next barrier. */
__device__ inline void publish_to_groups()
{
    SBP_GROUP_ASM("fence.proxy.async.shared::cta;" : : : "memory");
}

/* The compiler must keep its own use of these registers on one side of this place. */
template <int GROUPS> __device__ inline void pin([[maybe_unused]] float (&sums)[GROUPS][4])
{
#pragma unroll
    for (int i = 0; i < GROUPS * 4; i++) {
        SBP_GROUP_ASM("" : "+f"(sums[i / 4][i % 4]) : : "memory");
    }
}

__device__ inline void begin_group_products()
{
    SBP_GROUP_ASM("wgmma.fence.sync.aligned;" : : : "memory");
}

__device__ inline void end_group_products()
{
    SBP_GROUP_ASM("wgmma.commit_group.sync.aligned;" : : : "memory");
}

__device__ inline void finish_group_products()
{
    SBP_GROUP_ASM("wgmma.wait_group.sync.aligned 0;" : : : "memory");
}

// clang-format off
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types, and parts of names
#define SBP_SUMS_4(g) "+f"(c[g][0]), "+f"(c[g][1]), "+f"(c[g][2]), "+f"(c[g][3])
#define SBP_SUMS_16(g) SBP_SUMS_4(g), SBP_SUMS_4(g + 1), SBP_SUMS_4(g + 2), SBP_SUMS_4(g + 3)
#define SBP_SUMS_32(g) SBP_SUMS_16(g), SBP_SUMS_16(g + 4)
#define SBP_SUMS_64(g) SBP_SUMS_32(g), SBP_SUMS_32(g + 8)
#define SBP_PLACES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SBP_PLACES_32 SBP_PLACES_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SBP_PLACES_64 SBP_PLACES_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SBP_WGMMA(columns, sums, name) \
    "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." name "." name " {" SBP_PLACES_##sums "}, "

/* Each starts c (64, columns) += a (64, 16) b (16, columns). Unless it is turned, an operand's rows
 * run along the 16. Without ADDS, c is taken to be zeros. The second takes `a` from registers, and a turned `b`. */
#define SBP_DEFINE_WGMMA(type, name, columns, sums, of_memory, of_registers) \
    template <bool A_TURNED, bool B_TURNED, bool ADDS> \
    __device__ inline void start_multiply_add([[maybe_unused]] float (&c)[(columns) / 8][4], \
        [[maybe_unused]] uint64_t a, [[maybe_unused]] uint64_t b, const type *) \
    { \
        SBP_GROUP_ASM(SBP_WGMMA(columns, sums, name) of_memory : SBP_SUMS_##sums(0) \
                      : "l"(a), "l"(b), "n"(int{ADDS}), "n"(int{A_TURNED}), "n"(int{B_TURNED})); \
    } \
    __device__ inline void start_multiply_add([[maybe_unused]] float (&c)[(columns) / 8][4], \
        [[maybe_unused]] const uint32_t (&a)[4], [[maybe_unused]] uint64_t b, const type *) \
    { \
        SBP_GROUP_ASM(SBP_WGMMA(columns, sums, name) of_registers : SBP_SUMS_##sums(0) \
                      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
    }
#define SBP_DEFINE_WGMMAS(type, name) \
    SBP_DEFINE_WGMMA(type, name, 32, 16, "%16, %17, %18, 1, 1, %19, %20;", \
                     "{%16, %17, %18, %19}, %20, 1, 1, 1, 1;") \
    SBP_DEFINE_WGMMA(type, name, 64, 32, "%32, %33, %34, 1, 1, %35, %36;", \
                     "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;") \
    SBP_DEFINE_WGMMA(type, name, 128, 64, "%64, %65, %66, 1, 1, %67, %68;", \
                     "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;")
// NOLINTEND(bugprone-macro-parentheses)
// clang-format on

SBP_DEFINE_WGMMAS(__half, "f16")
SBP_DEFINE_WGMMAS(__nv_bfloat16, "bf16")

#endif
