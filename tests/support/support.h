/* What all tests share. */
#ifndef SBP_TESTS_SUPPORT_SUPPORT_H
#define SBP_TESTS_SUPPORT_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "libsbp/base/arena.h"
#include "libsbp/layout.h"
#include "sbp/plan.h"

#define MT5_CONFIG SBP_SOURCE_DIR "/configs/mt5_2x4.yaml"
#define GOLDEN SBP_SOURCE_DIR "/tests/data/t5-golden"

/* For the `err` argument of the call that is being checked. */
extern sbp_error test_error;

#define assert_ok(call) check_status(call, SBP_OK, "", __FILE__, __LINE__)
/* The message must contain `words`. */
#define assert_refused(call, status, words) check_status(call, status, words, __FILE__, __LINE__)
void check_status(sbp_status got, sbp_status expected, const char *words, const char *file,
                  int line);

#define assert_layout(layout, expected) assert_string_equal(sbp_layout_text(layout).text, expected)

sbp_arena *test_arena(void); /* freed at exit */

sbp_mesh mesh_of(const char *text);
sbp_shape shape_of(const char *text);
sbp_layout layout_of(const char *text);

/* A file in a folder that is removed at exit. */
const char *temp_file(const char *name, const void *data, size_t size);
const char *temp_text(const char *name, const char *text);

/* Applies settings of the form "a.b=1; c=2" to the config at `path`, which may be NULL. */
sbp_status try_config(sbp_config **out, const char *path, const char *settings);
sbp_status try_plan(sbp_plan **out, const char *path, const char *settings, const sbp_graph *graph);
sbp_plan *plan_of(const char *path, const char *settings);
char *plan_text(const sbp_plan *plan, sbp_format format);

/* Where element `index` of a shard lies in the whole tensor. */
int64_t whole_index(const sbp_shard *shard, const sbp_shape *whole, int64_t index);

/* What `rank` holds of element `index`, whose logical value is `value`. Partial values are small
 * integers of mixed sign, so that sums of them are exact. */
double share_of(double value, int64_t index, const sbp_mesh *mesh, const sbp_layout *layout,
                int rank);

#endif
