/* Elements of any type, as the host reads and writes them. */
#ifndef SBP_LIBSBP_NUMBER_H
#define SBP_LIBSBP_NUMBER_H

#include <math.h>
#include <string.h>

#include "sbp/layout.h"

static inline float sbp_float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t sbp_bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float sbp_from_bf16(uint16_t bits)
{
    return sbp_float_of_bits((uint32_t)bits << 16);
}

/* Both narrowings round to the nearest, and ties to even. */
static inline uint16_t sbp_to_bf16(float value)
{
    uint32_t bits = sbp_bits_of_float(value);
    return (uint16_t)(isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float sbp_from_fp16(uint16_t bits)
{
    uint32_t rest = (uint32_t)(bits & 0x7fff) << 13;
    float size = (bits & 0x7c00) == 0x7c00 ? sbp_float_of_bits(rest | 0x7f800000)
                 : bits & 0x7c00           ? sbp_float_of_bits(rest + (112U << 23))
                                           : (float)(bits & 0x3ff) * 0x1p-24F;
    return bits >> 15 ? -size : size;
}

static inline uint16_t sbp_to_fp16(float value)
{
    uint32_t bits = sbp_bits_of_float(fabsf(value));
    uint32_t size = isnan(value)            ? 0x7e00
                    : fabsf(value) >= 65520 ? 0x7c00
                    : fabsf(value) < 0x1p-14F
                        ? (uint32_t)rintf(fabsf(value) * 0x1p24F)
                        : (bits - (112U << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    return (uint16_t)(size | (sbp_bits_of_float(value) >> 16 & 0x8000));
}

static inline double sbp_element_get(const void *data, int64_t index, sbp_dtype dtype)
{
    switch (dtype) {
    case SBP_FP32:
        return ((const float *)data)[index];
    case SBP_FP16:
        return sbp_from_fp16(((const uint16_t *)data)[index]);
    case SBP_BF16:
        return sbp_from_bf16(((const uint16_t *)data)[index]);
    case SBP_INT32:
        return ((const int32_t *)data)[index];
    case SBP_INT64:
        return (double)((const int64_t *)data)[index];
    default:
        return ((const uint8_t *)data)[index];
    }
}

/* Bytes wrap around. */
static inline void sbp_element_set(void *data, int64_t index, sbp_dtype dtype, double value)
{
    if (dtype == SBP_FP32)
        ((float *)data)[index] = (float)value;
    else if (dtype == SBP_FP16 || dtype == SBP_BF16)
        ((uint16_t *)data)[index] =
            dtype == SBP_FP16 ? sbp_to_fp16((float)value) : sbp_to_bf16((float)value);
    else if (dtype == SBP_INT32)
        ((int32_t *)data)[index] = (int32_t)value;
    else if (dtype == SBP_INT64)
        ((int64_t *)data)[index] = (int64_t)value;
    else
        ((uint8_t *)data)[index] = (uint8_t)(int64_t)value;
}

#endif
