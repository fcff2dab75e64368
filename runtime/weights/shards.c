/* A shard passes through the host a few slices at a time. */
#include <math.h>

#include "libsbp/base/random.h"
#include "libsbp/number.h"
#include "runtime/weights/weights.h"

enum { PASSING_ELEMENTS = 1 << 20, PART_ELEMENTS = 1 << 12 };

typedef struct {
    const sbp_device *device;
    const sbp_lasting *lasting;
    sbp_shard shard;    /* of the slices that are passing */
    int64_t left, most; /* slices */
    char *data;         /* where those lie on the device */
    float *values, *turned;
    void *narrow; /* the values in the tensor's type */
    const sbp_tensor *drawn;
    uint64_t key;
} slices;

/* With the experts last, a file's runs go across the slices, so all pass at once. Only adapters are
 * stored so. */
static slices slices_of(const sbp_executor *e, const sbp_lasting *lasting, bool is_turned,
                        sbp_arena *scratch)
{
    slices s = {
        .device = lasting->is_on_host ? &sbp_cpu : e->comm->device,
        .lasting = lasting,
        .data = lasting->data,
        .shard = sbp_shard_of(&lasting->shape, &e->plan->request.mesh, &lasting->layout, e->index)};
    int64_t count = sbp_shape_elements(&s.shard.shape);
    if (!count)
        return s;
    s.left = s.shard.shape.dims ? s.shard.shape.extent[0] : 1;
    s.most = is_turned ? s.left : sbp_min(s.left, 1 + PASSING_ELEMENTS / (count / s.left));
    count = count / s.left * s.most;
    s.values = SBP_NEW(scratch, float, count);
    s.turned = is_turned ? SBP_NEW(scratch, float, count) : NULL;
    s.narrow = lasting->dtype == SBP_FP32
                   ? s.values
                   : sbp_alloc(scratch, (size_t)count, (size_t)sbp_dtype_bytes(lasting->dtype));
    s.shard.shape.extent[0] = 0;
    return s;
}

static size_t passing_bytes(const slices *s)
{
    return (size_t)(sbp_shape_elements(&s->shard.shape) * sbp_dtype_bytes(s->lasting->dtype));
}

static bool next_slices(slices *s, const sbp_executor *e)
{
    int64_t *passing = &s->shard.shape.extent[0];
    if (!s->left)
        return false;
    s->data += *passing ? passing_bytes(s) : 0;
    s->shard.start[0] += *passing;
    s->left -= *passing = sbp_min(s->most, s->left);
    sbp_comm_beat(e->comm);
    return true;
}

static int64_t part_stop(const slices *s, int64_t part)
{
    return sbp_min((part + 1) * PART_ELEMENTS, sbp_shape_elements(&s->shard.shape));
}

/* Normal values by Box and Muller's method, keyed by each element's place in the whole tensor. */
static void draw_part(const void *context, int64_t part)
{
    const slices *s = context;
    const sbp_shard whole = {.shape = s->drawn->shape};
    int64_t length = sbp_shard_row_length(&s->shard);
    uint64_t index = 0;
    for (int64_t first = part * PART_ELEMENTS, i = first, stop = part_stop(s, part); i < stop;
         i++, index++) {
        if (i == first || i % length == 0)
            index = (uint64_t)(sbp_shard_row_offset(&s->shard, &whole, i / length) + i % length);
        double radius = sqrt(-2 * log(1 - sbp_random_uniform(s->key, 2 * index)));
        s->values[i] = (float)(s->drawn->initial_mean +
                               s->drawn->initial_std * radius *
                                   cos(2 * M_PI * sbp_random_uniform(s->key, 2 * index + 1)));
    }
}

static void narrow_part(const void *context, int64_t part)
{
    const slices *s = context;
    for (int64_t i = part * PART_ELEMENTS, stop = part_stop(s, part); i < stop; i++)
        sbp_element_set(s->narrow, i, s->lasting->dtype, s->values[i]);
}

static void widen_part(const void *context, int64_t part)
{
    const slices *s = context;
    for (int64_t i = part * PART_ELEMENTS, stop = part_stop(s, part); i < stop; i++)
        s->values[i] = (float)sbp_element_get(s->narrow, i, s->lasting->dtype);
}

/* Threads share the slices out in parts. */
static void each_part(const slices *s, void (*run)(const void *, int64_t))
{
    int64_t count = sbp_shape_elements(&s->shard.shape);
    sbp_cpu_spread((count + PART_ELEMENTS - 1) / PART_ELEMENTS, count, run, s);
}

static void upload(const slices *s)
{
    if (s->narrow != s->values)
        each_part(s, narrow_part);
    s->device->upload(s->device, s->data, s->narrow, passing_bytes(s));
}

static void turn(const slices *s, bool is_to_file)
{
    int64_t experts = s->shard.shape.extent[0];
    int64_t each = sbp_shape_elements(&s->shard.shape) / experts;
    for (int64_t e = 0; e < experts; e++)
        for (int64_t i = 0; i < each; i++)
            if (is_to_file)
                s->turned[i * experts + e] = s->values[e * each + i];
            else
                s->values[e * each + i] = s->turned[i * experts + e];
}

static bool each_run(const slices *s, const sbp_file_form *form, sbp_run_function *function,
                     void *context)
{
    const int64_t *extent = s->shard.shape.extent;
    const int64_t *start = s->shard.start;
    const sbp_shard shard = s->turned ? (sbp_shard){.shape = {3, {extent[1], extent[2], extent[0]}},
                                                    .start = {start[1], start[2], start[0]}}
                                      : s->shard;
    const sbp_flat_copy flat = sbp_copy_flatten(&shard, &(sbp_shard){.shape = form->shape}, &shard);
    int64_t length = sbp_shard_row_length(&flat.region);
    for (int64_t at = 0, count = sbp_shape_elements(&shard.shape); at < count;) {
        sbp_file_run run = sbp_form_locate(
            form, sbp_shard_row_offset(&flat.region, &flat.to, at / length) + at % length);
        run.count = sbp_min(run.count, length - at % length);
        if (!function(context, (s->turned ? s->turned : s->values) + at, run))
            return false;
        at += run.count;
    }
    return true;
}

void sbp_shard_draw(const sbp_executor *executor, const sbp_lasting *lasting,
                    const sbp_tensor *drawn, sbp_arena *scratch)
{
    scratch = sbp_arena_child(scratch);
    slices s = slices_of(executor, lasting, false, scratch);
    s.drawn = drawn;
    s.key = sbp_random_key(executor->seed, 0, lasting->name);
    while (next_slices(&s, executor)) {
        each_part(&s, draw_part);
        upload(&s);
    }
    sbp_arena_free(scratch);
}

void sbp_shard_fill(const sbp_executor *executor, const sbp_lasting *lasting,
                    const sbp_file_form *form, sbp_run_function *read, void *context,
                    sbp_arena *scratch)
{
    scratch = sbp_arena_child(scratch);
    for (slices s = slices_of(executor, lasting, form->has_experts_last, scratch);
         next_slices(&s, executor);) {
        each_run(&s, form, read, context);
        if (s.turned)
            turn(&s, false);
        upload(&s);
    }
    sbp_arena_free(scratch);
}

bool sbp_shard_visit(const sbp_executor *executor, const sbp_lasting *lasting,
                     const sbp_file_form *form, sbp_run_function *write, void *context,
                     sbp_arena *scratch)
{
    bool goes_on = true;
    scratch = sbp_arena_child(scratch);
    for (slices s = slices_of(executor, lasting, form->has_experts_last, scratch);
         goes_on && next_slices(&s, executor);) {
        s.device->download(s.device, s.narrow, s.data, passing_bytes(&s));
        if (s.narrow != s.values)
            each_part(&s, widen_part);
        if (s.turned)
            turn(&s, true);
        goes_on = each_run(&s, form, write, context);
    }
    sbp_arena_free(scratch);
    return goes_on;
}
