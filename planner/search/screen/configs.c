/* Looks at parallel configs with their layouts open, on all cores. A look takes as long as some ten
 * at a baseline, and before it only the kernels bound the step. So they go in the order of a guess,
 * which each look improves. The configs of a number of stages are a table, with a row for each
 * number of micro-batches and a column for each mesh. The guess is the best step in the config's
 * row, times how far behind the best its column has been. The siblings of the best go early,
 * and rows whose micro-batches are known to be far too large go late. */
#include <math.h>

#include "planner/search/screen/families.h"

typedef struct {
    double ns, of_looks; /* the best likely step of its baselines, and of its looks */
    int looks;
} config_row;

typedef struct {
    double of_baselines, of_looks; /* the least that they were over their row's best */
} config_column;

/* What is known of all configs with a number of stages. */
typedef struct {
    int64_t too_few;     /* the most micro-batches with which one was far too large */
    double cost_of_size; /* by which that raises the guesses of those with no more */
} config_depth;

typedef struct {
    sbp_listed *listed;
    config_row *row;
    config_column *column;
    config_depth *depth;
    const config_column *merged[SBP_MAX_AXES]; /* those with two of its axes as one */
    bool is_begun;
    sbp_looking looking;
} config_look;

typedef struct {
    sbp_map rows, columns, depths;
    config_look *all;
    const config_look *best; /* of those that have ended */
    double gain;             /* that one's step over its row's baselines' */
    int count;
} config_table;

static void **slot_of(sbp_map *by_request, const sbp_request *request, const sbp_parallel *parallel)
{
    void **map = sbp_map_slot(by_request, &(const void *){request}, sizeof(void *));
    if (!*map)
        *map = sbp_copy(by_request->arena, &(sbp_map){.arena = by_request->arena}, sizeof(sbp_map));
    return sbp_parallel_slot(*map, parallel);
}

static config_row *row_of(config_table *t, const sbp_request *request, sbp_parallel parallel)
{
    parallel.mesh.axes = 0;
    void **slot = slot_of(&t->rows, request, &parallel);
    if (!*slot)
        *slot = sbp_copy(t->rows.arena, &(config_row){.ns = INFINITY, .of_looks = INFINITY},
                         sizeof(config_row));
    return *slot;
}

static config_column *column_of(config_table *t, const sbp_request *request, sbp_parallel parallel)
{
    parallel.accumulation = 0;
    void **slot = slot_of(&t->columns, request, &parallel);
    if (!*slot)
        *slot =
            sbp_copy(t->columns.arena, &(config_column){INFINITY, INFINITY}, sizeof(config_column));
    return *slot;
}

static config_depth *depth_of(config_table *t, const sbp_request *request, int stages)
{
    void **slot = slot_of(&t->depths, request, &(sbp_parallel){.stages = stages});
    if (!*slot)
        *slot = SBP_NEW(t->depths.arena, config_depth, 1);
    return *slot;
}

static sbp_parallel merged_at(sbp_parallel parallel, int axis)
{
    sbp_mesh *mesh = &parallel.mesh;
    mesh->size[axis] *= mesh->size[axis + 1];
    mesh->axes--;
    for (int a = axis + 1; a < mesh->axes; a++)
        mesh->size[a] = mesh->size[a + 1];
    return parallel;
}

static void note_baselines(config_table *t, const sbp_screen *screen)
{
    for (int is_of_columns = 0; is_of_columns < 2; is_of_columns++)
        for (int i = 0; i < screen->standard.count; i++) {
            const sbp_listed *listed = screen->standard.at[i];
            const sbp_request *request = listed->candidate.request;
            const sbp_parallel parallel = sbp_open_parallel(request, listed->candidate.parallel);
            if (isinf(listed->likely_ns))
                continue;
            config_row *row = row_of(t, request, parallel);
            row->ns = fmin(row->ns, listed->likely_ns);
            config_column *column = is_of_columns ? column_of(t, request, parallel) : NULL;
            double least = listed->is_estimated ? 1 : SBP_COST_OF_UNKNOWN * SBP_COST_OF_UNKNOWN;
            if (column)
                column->of_baselines =
                    fmin(column->of_baselines, fmax(least, listed->likely_ns / row->ns));
        }
}

/* A row without baselines has micro-batches that are no smaller than those of the row before. */
static config_table table_of(const sbp_screen *screen, sbp_arena *arena, double cutoff_ns)
{
    config_table t = {.rows.arena = arena,
                      .columns.arena = arena,
                      .depths.arena = arena,
                      .gain = 1,
                      .all = SBP_NEW(arena, config_look, screen->open.count)};
    note_baselines(&t, screen);
    for (int i = 0; i < screen->open.count; i++) {
        sbp_listed *listed = screen->open.at[i];
        const sbp_candidate *c = &listed->candidate;
        if (listed->slow_ns >= cutoff_ns)
            continue;
        config_look *own = &t.all[t.count++];
        *own = (config_look){.listed = listed,
                             .row = row_of(&t, c->request, c->parallel),
                             .column = column_of(&t, c->request, c->parallel),
                             .depth = depth_of(&t, c->request, c->parallel.stages)};
        for (int a = 0; a + 1 < c->parallel.mesh.axes && c->parallel.mesh.axes > 2; a++)
            own->merged[a] = column_of(&t, c->request, merged_at(c->parallel, a));
        double least_ns =
            fmax((double)c->kernels_ns, isinf(cutoff_ns) ? 0 : cutoff_ns / SBP_NEAR_BEST);
        own->row->ns = isinf(own->row->ns) ? SBP_FAR_OFF * least_ns : fmax(own->row->ns, least_ns);
    }
    return t;
}

/* A baseline that was ruled out has only a bound, which a look may show to be far too low. */
static double row_ns(const config_row *row)
{
    return isinf(row->of_looks)
               ? row->ns
               : fmin(row->of_looks, row->ns * sqrt(fmin(row->of_looks / row->ns, SBP_FAR_OFF)));
}

/* Open layouts may do well where a baseline does badly, so that counts for less. */
static double ratio_of(const config_column *column)
{
    if (isfinite(column->of_looks))
        return column->of_looks;
    return isinf(column->of_baselines) ? SBP_COST_OF_UNKNOWN
                                       : sqrt(fmin(column->of_baselines, SBP_FAR_OFF));
}

static double guess_of(const config_table *t, const config_look *look)
{
    double ratio = ratio_of(look->column);
    double of_merged = INFINITY;
    for (int a = 0; look->merged[a]; a++) /* the outer axis gains most by a split */
        of_merged = fmin(of_merged, ratio_of(look->merged[a]) * pow(SBP_COST_OF_AN_AXIS, a));
    if (look->merged[0] && isinf(look->column->of_looks))
        ratio = (isinf(look->column->of_baselines) ? of_merged
                                                   : fmin(ratio * SBP_COST_OF_AN_AXIS, of_merged)) *
                SBP_COST_OF_AN_AXIS;
    if (look->listed->candidate.parallel.accumulation <= look->depth->too_few)
        ratio *= look->depth->cost_of_size;
    if (!look->row->looks) /* open layouts may gain there as they have elsewhere */
        ratio *= t->gain;
    return row_ns(look->row) * ratio * (1 + (SBP_COST_OF_A_LOOK - 1) * look->row->looks);
}

/* The same mesh, but for how two neighbouring axes share their devices. */
static bool are_siblings(const config_look *a, const config_look *b)
{
    for (int i = 0; a->row == b->row && a->merged[i]; i++)
        if (a->merged[i] == b->merged[i])
            return true;
    return false;
}

/* A third axis is too dear for a guess that no look has informed. */
static config_look *most_promising(const config_table *t, const sbp_cutoff *cutoff,
                                   bool is_thorough, bool is_blind)
{
    config_look *best = NULL;
    double least = INFINITY;
    for (config_look *look = t->all; look < t->all + t->count; look++) {
        double kernels_ns = (double)look->listed->candidate.kernels_ns;
        if (look->is_begun || look->listed->slow_ns >= cutoff->ns || (is_blind && look->merged[0]))
            continue;
        double ns = guess_of(t, look);
        if (t->best && are_siblings(look, t->best))
            ns = fmin(ns, t->best->listed->likely_ns * SBP_NEAR_BEST);
        bool has_hope =
            is_thorough || ns - (ns - kernels_ns) * SBP_HOPED_SHARE < cutoff->ns / SBP_NEAR_BEST;
        if (has_hope && ns < least) {
            least = ns;
            best = look;
        }
    }
    return best;
}

static void learn_from(config_table *t, config_look *look)
{
    double ns = look->listed->likely_ns;
    if (!t->best || ns < t->best->listed->likely_ns)
        t->best = look;
    look->row->of_looks = fmin(look->row->of_looks, ns);
    if (look == t->best)
        t->gain = fmin(1, ns / look->row->ns);
    /* A look that is far too large says little of its mesh, and much of micro-batches as large. */
    double cost = pow(fmax(1, look->listed->excess / SBP_FAR_OFF), SBP_POWER_OF_EXCESS);
    int64_t accumulation = look->listed->candidate.parallel.accumulation;
    if (accumulation == look->depth->too_few)
        look->depth->cost_of_size = fmin(look->depth->cost_of_size, cost);
    else if (accumulation > look->depth->too_few && cost > 1)
        *look->depth = (config_depth){accumulation, cost};
    if (cost <= 1)
        look->column->of_looks =
            fmin(look->column->of_looks, fmin(ns / row_ns(look->row), SBP_HOPELESS_EXCESS));
}

static void take_look(void *context)
{
    config_look *look = context;
    sbp_look_at_open(&look->looking, look->listed);
}

void sbp_screen_open(sbp_screen *screen, sbp_cutoff cutoff, int64_t work)
{
    enum { WORK_OF_A_GUESS = 10 };
    if (!screen->open.count)
        return;
    const sbp_request *request = screen->open.at[0]->candidate.request;
    sbp_arena *scratch = sbp_arena_child(screen->arena);
    config_table table = table_of(screen, scratch, cutoff.ns);
    int64_t first_work = screen->work;
    bool has_room = false;
    for (int done = 0;;) {
        int pending = sbp_workers_pending(screen->workers);
        int64_t spent = screen->work - first_work;
        bool may_start = pending < SBP_SOLVES_AT_ONCE &&
                         spent + pending * spent / sbp_max(1, done) < work &&
                         !sbp_request_is_stopped(request) && !(has_room && request->takes_any_fit);
        config_look *look =
            may_start ? most_promising(&table, &cutoff, request->effort >= SBP_THOROUGH_EFFORT,
                                       pending && done < SBP_SOLVES_AT_ONCE / 2)
                      : NULL;
        if (look) {
            screen->work += (int64_t)WORK_OF_A_GUESS * table.count;
            look->is_begun = true;
            look->row->looks++;
            look->looking =
                (sbp_looking){.arena = sbp_arena_apart(screen->arena), .cutoff = cutoff};
            sbp_workers_start(screen->workers, take_look, look, look->looking.arena);
        } else if (pending) {
            look = sbp_workers_finish(
                screen->workers,
                sbp_text_of("estimating open layouts in parallel config %d", ++done).text);
            has_room |= sbp_screen_take(screen, &cutoff, &look->looking);
            learn_from(&table, look);
        } else {
            break;
        }
    }
    sbp_arena_free(scratch);
}
