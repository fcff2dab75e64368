/* Matrix products, on cuBLAS. */
#include <cublas_v2.h>

#include "device/cuda/cuda.h"

static void close_blas(void *handle)
{
    cublasDestroy(handle);
}

/* fp32 is true fp32, and not TF32. Without the flag, a product that cuBLAS splits along its inner
 * dimension may add the parts in half precision. */
sbp_status sbp_cuda_open_blas(sbp_cuda *cuda, sbp_arena *arena, sbp_error *err)
{
    cublasStatus_t code = cublasCreate(&cuda->blas);
    if (code == CUBLAS_STATUS_SUCCESS) {
        sbp_arena_defer(arena, close_blas, cuda->blas);
        code = cublasSetStream(cuda->blas, cuda->compute.stream);
    }
    if (code == CUBLAS_STATUS_SUCCESS)
        code = cublasSetMathMode(cuda->blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    if (code != CUBLAS_STATUS_SUCCESS)
        return SBP_FAIL(err, SBP_ERR_NOMEM,
                        "cannot start cuBLAS on GPU %d: %s; see whether nvidia-smi shows it full",
                        cuda->number, cublasGetStatusString(code));
    return SBP_OK;
}

/* An empty sum. Its operands have no valid strides. */
static void clear(const sbp_device *dev, const sbp_gemm *g)
{
    int64_t width = sbp_dtype_bytes(g->c_is_fp32 ? SBP_FP32 : g->dtype);
    int64_t rows_each = g->c.stride == g->n ? g->m : 1;
    for (int64_t row = 0; row < g->m && !g->adds; row += rows_each)
        dev->zero(dev, (char *)g->c.data + row * g->c.stride * width,
                  (size_t)(rows_each * g->n * width));
}

/* cuBLAS is column-major, so it computes the transpose: c^T = b^T a^T. */
void sbp_cuda_gemm(const sbp_device *dev, const sbp_gemm *g)
{
    sbp_cuda *cuda = sbp_cuda_of(dev);
    cudaDataType type = g->dtype == SBP_FP16   ? CUDA_R_16F
                        : g->dtype == SBP_BF16 ? CUDA_R_16BF
                                               : CUDA_R_32F;
    float beta = g->adds ? 1.0F : 0.0F;
    if (g->first_row) {
        for (int64_t i = sbp_cuda_gemm_groups(dev, g) ? g->groups : 0; i < g->groups; i++) {
            const sbp_gemm one = sbp_gemm_of_group(g, i);
            sbp_cuda_gemm(dev, &one);
        }
        return;
    }
    if (g->m == 0 || g->n == 0)
        return;
    if (g->k == 0) {
        clear(dev, g);
        return;
    }
    cublasStatus_t code = cublasGemmEx_64(
        cuda->blas, g->b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
        g->a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N, g->n, g->m, g->k, &g->scale, g->b.data, type,
        g->b.stride, g->a.data, type, g->a.stride, &beta, g->c.data,
        g->c_is_fp32 ? CUDA_R_32F : type, g->c.stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (code != CUBLAS_STATUS_SUCCESS && cuda->failure.status == SBP_OK)
        sbp_error_set(&cuda->failure, SBP_ERR_COMM, "cuBLAS failed: %s",
                      cublasGetStatusString(code));
    sbp_cuda_queued(dev, cudaSuccess, "a product");
}
