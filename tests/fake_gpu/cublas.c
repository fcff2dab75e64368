/* Matrix products, column-major, by three loops. */
#include <cublas_v2.h>
#include <stdlib.h>

#include "libsbp/number.h"
#include "tests/fake_gpu/fake.h"

struct cublasContext {
    cudaStream_t stream;
    cublasMath_t mode;
};

typedef struct {
    void *data;
    int64_t rows, columns, leading; /* as it is stored */
    bool transposed;
    sbp_dtype dtype;
} matrix;

typedef struct {
    matrix a, b, c;
    int64_t k;
    float alpha, beta;
} product;

static int64_t index_of(const matrix *m, int64_t row, int64_t column)
{
    return m->transposed ? row * m->leading + column : column * m->leading + row;
}

/* Its `outer` rows, or columns, one after another. */
static float *widen(const matrix *m, int64_t outer, int64_t inner, bool by_columns)
{
    float *values = fake_new((size_t)(outer * inner + 1) * sizeof *values);
    for (int64_t o = 0; o < outer; o++)
        for (int64_t i = 0; i < inner; i++)
            values[o * inner + i] = (float)sbp_element_get(
                m->data, by_columns ? index_of(m, i, o) : index_of(m, o, i), m->dtype);
    return values;
}

static bool multiply(void *work)
{
    const product *p = work;
    float *a = widen(&p->a, p->c.rows, p->k, false);
    float *b = widen(&p->b, p->c.columns, p->k, true);
    for (int64_t j = 0; j < p->c.columns; j++)
        for (int64_t i = 0; i < p->c.rows; i++) {
            int64_t at = index_of(&p->c, i, j);
            float sum = 0;
            for (int64_t l = 0; l < p->k; l++)
                sum += a[i * p->k + l] * b[j * p->k + l];
            sbp_element_set(
                p->c.data, at, p->c.dtype,
                p->alpha * sum +
                    (p->beta != 0 ? p->beta * sbp_element_get(p->c.data, at, p->c.dtype) : 0));
        }
    free(a);
    free(b);
    return true;
}

static bool describe(matrix *out, const void *data, cudaDataType type, cublasOperation_t op,
                     int64_t rows, int64_t columns, int64_t leading)
{
    bool transposed = op != CUBLAS_OP_N;
    *out = (matrix){.data = (void *)data,
                    .rows = transposed ? columns : rows,
                    .columns = transposed ? rows : columns,
                    .leading = leading,
                    .transposed = transposed,
                    .dtype = type == CUDA_R_32F   ? SBP_FP32
                             : type == CUDA_R_16F ? SBP_FP16
                                                  : SBP_BF16};
    if (rows < 0 || columns < 0 || leading < 1 || leading < out->rows)
        return fake_violation("cublasGemmEx: a size or a leading dimension is too small");
    size_t elements = (size_t)(out->columns - 1) * (size_t)leading + (size_t)out->rows;
    return !rows || !columns ||
           fake_on_device(data, elements * (type == CUDA_R_32F ? 4 : 2), "cublasGemmEx");
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t op_a,
                               cublasOperation_t op_b, int64_t m, int64_t n, int64_t k,
                               const void *alpha, const void *a, cudaDataType a_type, int64_t lda,
                               const void *b, cudaDataType b_type, int64_t ldb, const void *beta,
                               void *c, cudaDataType c_type, int64_t ldc,
                               cublasComputeType_t compute, cublasGemmAlgo_t algorithm)
{
    (void)algorithm;
    product p = {.k = k, .alpha = *(const float *)alpha, .beta = *(const float *)beta};
    if ((compute != CUBLAS_COMPUTE_32F || a_type != b_type ||
         (c_type != a_type && c_type != CUDA_R_32F)) &&
        !fake_violation("cublasGemmEx: these types do not go together"))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (a_type != CUDA_R_32F &&
        !(handle->mode & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) &&
        !fake_violation("cublasGemmEx: in this math mode it may sum in half precision"))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    if (!describe(&p.a, a, a_type, op_a, m, k, lda) ||
        !describe(&p.b, b, b_type, op_b, k, n, ldb) ||
        !describe(&p.c, c, c_type, CUBLAS_OP_N, m, n, ldc))
        return CUBLAS_STATUS_INVALID_VALUE;
    fake_gpu.products++;
    fake_enqueue(handle->stream, multiply, &p, sizeof p);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t *out)
{
    *out = fake_new(sizeof **out);
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream)
{
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode)
{
    handle->mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle)
{
    free(handle);
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t code)
{
    (void)code;
    return fake_gpu.violation;
}
