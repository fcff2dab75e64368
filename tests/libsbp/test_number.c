#include "libsbp/number.h"
#include "tests/support/support.h"

/* Between two neighbours, all below the middle goes down, all above it up, and it to the even one.
 */
static void check_rounding(float (*widen)(uint16_t), uint16_t (*narrow)(float), uint16_t infinity)
{
    for (uint16_t bits = 0; bits < infinity; bits++) {
        double low = widen(bits);
        double gap = bits + 1 < infinity ? widen(bits + 1) - low : low - widen(bits - 1);
        float middle = (float)(low + gap / 2);
        assert_true(gap > 0);
        assert_int_equal(narrow((float)low), bits);
        assert_int_equal(narrow((float)-low), bits | 0x8000);
        assert_int_equal(narrow(nextafterf(middle, 0)), bits);
        assert_int_equal(narrow(middle), bits + (bits & 1));
        assert_int_equal(narrow(nextafterf(middle, INFINITY)), bits + 1);
    }
    assert_true(widen(infinity) == INFINITY && narrow(INFINITY) == infinity);
    assert_true(isnan(widen(narrow(NAN))));
}

static void fp16_rounds_to_nearest_even(void **state)
{
    (void)state;
    assert_true(sbp_from_fp16(1) == 0x1p-24F && sbp_from_fp16(0x3c00) == 1);
    assert_true(sbp_from_fp16(0xfbff) == -65504);
    check_rounding(sbp_from_fp16, sbp_to_fp16, 0x7c00);
}

static void bf16_rounds_to_nearest_even(void **state)
{
    (void)state;
    assert_true(sbp_from_bf16(0x3f80) == 1 && sbp_from_bf16(0xc049) == -3.140625F);
    check_rounding(sbp_from_bf16, sbp_to_bf16, 0x7f80);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fp16_rounds_to_nearest_even),
        cmocka_unit_test(bf16_rounds_to_nearest_even),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
