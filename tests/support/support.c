#include "tests/support/support.h"

#include <stdlib.h>
#include <string.h>

#include "libsbp/base/random.h"

sbp_error test_error;

void check_status(sbp_status got, sbp_status expected, const char *words, const char *file,
                  int line)
{
    if (got == expected && (got == SBP_OK || strstr(test_error.message, words)))
        return;
    print_error("expected status %d with \"%s\", and got %d: %s\n", expected, words, got,
                got == SBP_OK ? "" : test_error.message);
    _fail(file, line);
}

static sbp_arena *shared_arena;

static void free_arena(void)
{
    sbp_arena_free(shared_arena);
}

sbp_arena *test_arena(void)
{
    if (!shared_arena) {
        shared_arena = sbp_arena_create();
        atexit(free_arena);
    }
    return shared_arena;
}

sbp_mesh mesh_of(const char *text)
{
    sbp_mesh mesh;
    assert_ok(sbp_mesh_parse(&mesh, text, &test_error));
    return mesh;
}

sbp_shape shape_of(const char *text)
{
    sbp_shape shape;
    assert_ok(sbp_shape_parse(&shape, text, &test_error));
    return shape;
}

sbp_layout layout_of(const char *text)
{
    sbp_layout layout;
    assert_ok(sbp_layout_parse(&layout, text, &test_error));
    return layout;
}

static void remove_path(void *path)
{
    remove(path);
}

const char *temp_file(const char *name, const void *data, size_t size)
{
    static char *folder;
    if (!folder) {
        folder = sbp_print(test_arena(), "%s/sbp-test-XXXXXX",
                           getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
        assert_non_null(mkdtemp(folder));
        sbp_arena_defer(test_arena(), remove_path, folder);
    }
    char *path = sbp_print(test_arena(), "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
    sbp_arena_defer(test_arena(), remove_path, path);
    return path;
}

const char *temp_text(const char *name, const char *text)
{
    return temp_file(name, text, strlen(text));
}

sbp_status try_config(sbp_config **out, const char *path, const char *settings)
{
    char copy[2048];
    char *rest = NULL;
    assert_true(snprintf(copy, sizeof copy, "%s", settings) < (int)sizeof copy);
    sbp_status status = sbp_config_create(out, path, &test_error);
    for (char *key = strtok_r(copy, ";", &rest); key && status == SBP_OK;
         key = strtok_r(NULL, ";", &rest)) {
        key += strspn(key, " ");
        if (!*key)
            continue;
        size_t length = strcspn(key, "=");
        assert_int_equal(key[length], '=');
        key[length] = '\0';
        status = sbp_config_set(*out, key, key + length + 1, &test_error);
    }
    if (status != SBP_OK) {
        sbp_config_free(*out);
        *out = NULL;
    }
    return status;
}

sbp_status try_plan(sbp_plan **out, const char *path, const char *settings, const sbp_graph *graph)
{
    sbp_config *config = NULL;
    *out = NULL;
    sbp_status status = try_config(&config, path, settings);
    if (status == SBP_OK)
        status = sbp_plan_create(out, config, graph, &test_error);
    sbp_config_free(config);
    return status;
}

sbp_plan *plan_of(const char *path, const char *settings)
{
    sbp_plan *plan = NULL;
    assert_ok(try_plan(&plan, path, settings, NULL));
    return plan;
}

char *plan_text(const sbp_plan *plan, sbp_format format)
{
    char *text = NULL;
    size_t size = 0;
    FILE *memory = open_memstream(&text, &size);
    assert_ok(sbp_plan_write(memory, plan, format, &test_error));
    fclose(memory);
    sbp_arena_defer(test_arena(), free, text);
    return text;
}

int64_t whole_index(const sbp_shard *shard, const sbp_shape *whole, int64_t index)
{
    int64_t found = 0;
    int64_t stride = 1;
    for (int d = whole->dims - 1; d >= 0; d--) {
        found += (shard->start[d] + index % shard->shape.extent[d]) * stride;
        index /= shard->shape.extent[d];
        stride *= whole->extent[d];
    }
    return found;
}

static double noise(int term, int64_t index)
{
    return (double)(sbp_random((uint64_t)term, (uint64_t)index) % 9) - 4;
}

double share_of(double value, int64_t index, const sbp_mesh *mesh, const sbp_layout *layout,
                int rank)
{
    unsigned maxed = sbp_layout_axes(layout, SBP_PARTIAL_MAX);
    unsigned summed = sbp_layout_axes(layout, SBP_PARTIAL);
    if (maxed)
        return sbp_group_index(mesh, maxed, rank) == index % sbp_group_size(mesh, maxed)
                   ? value
                   : value - 3;
    int term = sbp_group_index(mesh, summed, rank);
    if (term > 0)
        return noise(term, index);
    for (int other = 1; other < sbp_group_size(mesh, summed); other++)
        value -= noise(other, index);
    return value;
}
