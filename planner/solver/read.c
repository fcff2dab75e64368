/* Reads the format of the IOPDDL contest. Keys come in any order, so the rows of each list are kept
 * until the file ends, equal ones once. */
#include <inttypes.h>

#include "formats/file.h"
#include "formats/json/stream.h"
#include "planner/solver/store.h"

typedef struct {
    const int64_t *value;
    int count;
} row;

typedef SBP_LIST(row) rows;

typedef struct {
    sbp_arena *scratch;
    sbp_store *store;
    sbp_json_stream *stream;
    SBP_LIST(int64_t) numbers; /* of the row that is being read */
    rows node[3], edge[2];     /* in the order of their keys */
} problem_reader;

enum { MOST_NUMBERS = 1 << 25, MOST_ROWS = 1 << 23 }; /* gzip packs a thousandfold */
enum { COSTS, USAGES, INTERVALS, ENDS = 1 };
enum { NAME, NODES, EDGES, LIMIT };
static const char *const file_keys[] = {"problem", NULL};
static const char *const problem_keys[] = {"name", "nodes", "edges", "usage_limit", NULL};
static const char *const node_keys[] = {"costs", "usages", "intervals", NULL};
static const char *const edge_keys[] = {"costs", "nodes", NULL};

static sbp_status read_exact(int64_t *out, problem_reader *r, sbp_error *err)
{
    SBP_TRY(sbp_stream_integer(out, r->stream, err));
    if (*out == INT64_MAX || *out == -INT64_MAX)
        return SBP_BAD_INPUT(err, "a number is too large: the most is %" PRId64, INT64_MAX - 1);
    return SBP_OK;
}

/* Python writes an infinite float as Infinity. */
static sbp_status read_cost(int64_t *out, problem_reader *r, sbp_error *err)
{
    *out = SBP_FORBIDDEN;
    return sbp_stream_peek(r->stream) == 'I' ? sbp_stream_word(r->stream, "Infinity", err)
                                             : sbp_stream_integer(out, r->stream, err);
}

static sbp_status read_row(row *out, problem_reader *r, bool holds_costs, sbp_error *err)
{
    for (r->numbers.count = 0;;) {
        bool more = false;
        SBP_TRY(sbp_stream_member(&more, r->stream, '[', r->numbers.count, err));
        if (!more)
            break;
        if (r->numbers.count == MOST_NUMBERS)
            return SBP_BAD_INPUT(err, "a table has at most %s numbers",
                                 sbp_count_text(MOST_NUMBERS).text);
        int64_t *number = SBP_PUSH(r->scratch, r->numbers);
        SBP_TRY((holds_costs ? read_cost : read_exact)(number, r, err));
    }
    out->count = r->numbers.count;
    out->value = sbp_intern(&r->store->arrays, r->numbers.at, (size_t)out->count * sizeof(int64_t));
    return SBP_OK;
}

static sbp_status read_rows(rows *out, problem_reader *r, bool holds_costs, sbp_error *err)
{
    for (;;) {
        bool more = false;
        SBP_TRY(sbp_stream_member(&more, r->stream, '[', out->count, err));
        if (!more)
            return SBP_OK;
        if (out->count == MOST_ROWS)
            return SBP_BAD_INPUT(err, "a problem has at most %s nodes, and as many edges",
                                 sbp_count_text(MOST_ROWS).text);
        SBP_TRY(read_row(SBP_PUSH(r->scratch, *out), r, holds_costs, err));
    }
}

typedef sbp_status member_reader(problem_reader *r, int key, sbp_error *err);

static sbp_status read_object(problem_reader *r, const char *const *keys, int required,
                              member_reader *read_member, sbp_error *err)
{
    unsigned seen = 0;
    for (int index = 0;; index++) {
        bool more = false;
        SBP_TRY(sbp_stream_member(&more, r->stream, '{', index, err));
        if (!more)
            break;
        char text[40];
        int key = 0;
        SBP_TRY(sbp_stream_string(text, sizeof text, r->stream, err));
        SBP_TRY_AT("unknown key", sbp_word_find(&key, keys, text, err), err);
        if (seen >> key & 1)
            return SBP_BAD_INPUT(err, "\"%s\" is given twice", text);
        seen |= 1U << key;
        SBP_TRY(sbp_stream_word(r->stream, ":", err));
        sbp_status status = read_member(r, key, err);
        SBP_TRY(keys == file_keys ? status : sbp_error_at(keys[key], status, err));
    }
    return seen >> required & 1 || (!seen && keys == edge_keys)
               ? SBP_OK
               : SBP_BAD_INPUT(err, "\"%s\" is missing", keys[required]);
}

static sbp_status read_of_nodes(problem_reader *r, int key, sbp_error *err)
{
    return read_rows(&r->node[key], r, key == COSTS, err);
}

static sbp_status read_of_edges(problem_reader *r, int key, sbp_error *err)
{
    return read_rows(&r->edge[key], r, key == COSTS, err);
}

static sbp_status read_of_problem(problem_reader *r, int key, sbp_error *err)
{
    char name[1];
    if (key != NODES && sbp_stream_peek(r->stream) == 'n')
        return sbp_stream_word(r->stream, "null", err);
    if (key == NAME)
        return sbp_stream_string(name, sizeof name, r->stream, err);
    if (key != LIMIT)
        return key == NODES ? read_object(r, node_keys, COSTS, read_of_nodes, err)
                            : read_object(r, edge_keys, COSTS, read_of_edges, err);
    SBP_TRY(read_exact(&r->store->usage_limit, r, err));
    return r->store->usage_limit < 0 ? SBP_BAD_INPUT(err, "it is negative; for none, leave it out")
                                     : SBP_OK;
}

static sbp_status read_of_file(problem_reader *r, int key, sbp_error *err)
{
    (void)key;
    return read_object(r, problem_keys, NODES, read_of_problem, err);
}

static sbp_status add_nodes(const problem_reader *r, sbp_error *err)
{
    const rows *list = r->node;
    bool has_usage =
        r->store->usage_limit != SBP_NO_LIMIT || list[USAGES].count || list[INTERVALS].count;
    for (int key = USAGES; has_usage && key <= INTERVALS; key++)
        if (list[key].count != list[COSTS].count)
            return SBP_BAD_INPUT(err, "nodes: %d have costs, but %d have %s", list[COSTS].count,
                                 list[key].count, node_keys[key]);
    for (int u = 0; u < list[COSTS].count; u++) {
        sbp_node node = {.choices = list[COSTS].at[u].count, .cost = list[COSTS].at[u].value};
        if (has_usage && list[USAGES].at[u].count != node.choices)
            return SBP_BAD_INPUT(err, "node %d has %d costs, but %d usages", u, node.choices,
                                 list[USAGES].at[u].count);
        if (has_usage && list[INTERVALS].at[u].count != 2)
            return SBP_BAD_INPUT(err, "the interval of node %d is not [begin, end]", u);
        if (has_usage) {
            node.usage = list[USAGES].at[u].value;
            node.begin = list[INTERVALS].at[u].value[0];
            node.end = list[INTERVALS].at[u].value[1];
        }
        SBP_TRY(sbp_store_add_node(r->store, &node, err));
    }
    return SBP_OK;
}

static sbp_status add_edges(const problem_reader *r, sbp_error *err)
{
    const rows *list = r->edge;
    if (list[ENDS].count != list[COSTS].count)
        return SBP_BAD_INPUT(err, "edges: %d have costs, but %d have nodes", list[COSTS].count,
                             list[ENDS].count);
    for (int e = 0; e < list[COSTS].count; e++) {
        if (list[ENDS].at[e].count != 2)
            return SBP_BAD_INPUT(err, "edge %d has %d nodes, and must have 2", e,
                                 list[ENDS].at[e].count);
        SBP_TRY(sbp_store_add_edge(r->store, list[ENDS].at[e].value, list[COSTS].at[e].value,
                                   list[COSTS].at[e].count, err));
    }
    return SBP_OK;
}

static sbp_status read_file(sbp_store *store, const char *path, sbp_error *err)
{
    problem_reader r = {.scratch = sbp_arena_child(store->arena), .store = store};
    SBP_TRY(sbp_stream_open(&r.stream, r.scratch, path, err));
    sbp_status status = read_object(&r, file_keys, 0, read_of_file, err);
    if (status == SBP_OK)
        status = sbp_stream_end(r.stream, err);
    SBP_TRY(sbp_stream_blame(r.stream, status, err));
    SBP_TRY_AT(sbp_path_name(path), add_nodes(&r, err), err);
    SBP_TRY_AT(sbp_path_name(path), add_edges(&r, err), err);
    sbp_arena_free(r.scratch);
    return SBP_OK;
}

sbp_status sbp_problem_read(sbp_problem **out, const char *path, sbp_error *err)
{
    SBP_TRY(sbp_problem_create(out, SBP_NO_LIMIT, err));
    sbp_status status;
    SBP_GUARD(status, sbp_store_of(*out)->arena, err, read_file(sbp_store_of(*out), path, err));
    if (status != SBP_OK) {
        sbp_problem_free(*out);
        *out = NULL;
    }
    return status;
}
