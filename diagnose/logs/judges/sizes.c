/* Sizes that a degree of parallelism must divide. */
#include <inttypes.h>

#include "diagnose/logs/judges/judges.h"

enum {
    USUAL_WAYS = 8,         /* where the log does not say */
    MOST_LISTED_WAYS = 64,  /* unless the job has more */
    LEAST_VOCABULARY = 1000 /* of a size without a name that may be one */
};

static const struct {
    const char *counted; /* after a number */
    bool is_padded;      /* it gives way, and not the degree */
} quantities[SBP_QUANTITIES] = {
    [SBP_QUANTITY_UNNAMED] = {.counted = ""},
    [SBP_QUANTITY_HEADS] = {.counted = "heads"},
    [SBP_QUANTITY_KEY_VALUE_HEADS] = {.counted = "key-value heads"},
    [SBP_QUANTITY_EXPERTS] = {.counted = "experts"},
    [SBP_QUANTITY_LAYERS] = {.counted = "layers"},
    [SBP_QUANTITY_VOCABULARY] = {.counted = "tokens of the vocabulary", .is_padded = true},
    [SBP_QUANTITY_FEED_FORWARD] = {.counted = "feed-forward units"},
    [SBP_QUANTITY_SEQUENCE] = {.counted = "positions of a sequence", .is_padded = true},
    [SBP_QUANTITY_BATCH] = {.counted = "samples of a batch", .is_padded = true},
    [SBP_QUANTITY_DEVICES] = {.counted = "devices"}};

static const char *const degrees[SBP_DEGREES] = {
    [SBP_DEGREE_TENSOR] = "tensor", [SBP_DEGREE_PIPELINE] = "pipeline",
    [SBP_DEGREE_EXPERT] = "expert", [SBP_DEGREE_SEQUENCE] = "sequence",
    [SBP_DEGREE_DATA] = "data",     [SBP_DEGREE_MODEL] = "model"};

/* 0 if the model has none, or there is no model. */
static int64_t size_in(const sbp_model_facts *model, sbp_logged_quantity quantity)
{
    if (!model)
        return 0;
    const int64_t sizes[SBP_QUANTITIES] = {[SBP_QUANTITY_HEADS] = model->heads,
                                           [SBP_QUANTITY_KEY_VALUE_HEADS] = model->key_value_heads,
                                           [SBP_QUANTITY_EXPERTS] = model->experts.count,
                                           [SBP_QUANTITY_LAYERS] = model->layers,
                                           [SBP_QUANTITY_VOCABULARY] = model->vocabulary,
                                           [SBP_QUANTITY_FEED_FORWARD] = model->experts.count
                                                                             ? model->experts.width
                                                                             : model->feed_forward};
    return sizes[quantity];
}

static const char *count_text(const sbp_case *c, int64_t size, sbp_logged_quantity quantity)
{
    const char *counted = quantities[quantity].counted;
    int length = (int)strlen(counted);
    length -= size == 1 && length && counted[length - 1] == 's';
    return sbp_print(c->scratch, "%s %.*s", sbp_count_text(size).text, length, counted);
}

typedef struct {
    sbp_case *c;
    int64_t most;
    const char *reasons; /* the sizes that lowered it */
} ways_search;

static void require(ways_search *s, int64_t size, sbp_logged_quantity quantity)
{
    if (size % s->most == 0)
        return;
    s->most = sbp_gcd(s->most, size);
    s->reasons = sbp_join(s->c->scratch, s->reasons, " and ", count_text(s->c, size, quantity));
}

/* What a model has that need not divide: a vocabulary is padded, and experts can be split each. */
static void prefer(ways_search *s, sbp_logged_quantity quantity, int64_t present)
{
    sbp_case *c = s->c;
    int64_t size = size_in(c->model, quantity);
    if (size % s->most == 0)
        return;
    int64_t ways = s->most;
    if (sbp_gcd(sbp_gcd(s->most, size), present) > 1)
        require(s, size, quantity);
    else if (size % sbp_gcd(ways, present))
        ways = sbp_gcd(ways, present);
    if (quantity == SBP_QUANTITY_EXPERTS)
        sbp_case_note(
            c, "%" PRId64 " ways would leave each device a slice of all %s, which do not divide",
            ways, count_text(c, size, quantity));
    else
        sbp_case_note(c, "%" PRId64 " ways need the vocabulary padded from %s to %s%s", ways,
                      sbp_count_text(size).text, sbp_count_text(sbp_round_up(size, ways)).text,
                      c->dialect->pads_vocabulary
                          ? sbp_print(c->scratch, ", which %s does by itself", c->dialect->title)
                          : "");
}

static void take_in_model(ways_search *s, int64_t present, sbp_logged_degree degree)
{
    sbp_case *c = s->c;
    const sbp_model_facts *model = c->model;
    bool is_tensor = degree != SBP_DEGREE_SEQUENCE;
    bool has_dense = !model->experts.count || model->experts.dense_layers;
    const int64_t widths[] = {is_tensor && has_dense ? model->feed_forward : 0,
                              is_tensor && model->experts.count ? model->experts.width : 0};
    require(s, model->heads, SBP_QUANTITY_HEADS);
    int64_t repeating = sbp_gcd(sbp_gcd(s->most, present), sbp_gcd(widths[0], widths[1]));
    require(s, model->key_value_heads, SBP_QUANTITY_KEY_VALUE_HEADS);
    for (int w = 0; w < SBP_COUNT(widths); w++)
        require(s, widths[w], SBP_QUANTITY_FEED_FORWARD);
    if (c->dialect->repeats_key_value_heads && repeating > model->key_value_heads &&
        repeating % sbp_max(1, model->key_value_heads) == 0)
        sbp_case_note(c, "%" PRId64 " ways work too: %s then repeats each key-value head",
                      repeating, c->dialect->title);
    if (is_tensor) {
        prefer(s, SBP_QUANTITY_EXPERTS, present);
        prefer(s, SBP_QUANTITY_VOCABULARY, present);
    }
}

static const char *list_ways(const sbp_case *c, sbp_ways ways)
{
    int64_t last = sbp_min(ways.most, sbp_max(MOST_LISTED_WAYS, ways.chosen));
    int64_t held = ways.chosen > 1 ? 0 : 1;
    const char *list = "";
    for (int64_t d = 2; d <= sbp_min(last, SBP_MAX_DEVICES); d++) {
        if (ways.most % d)
            continue;
        if (held)
            list = sbp_join(c->scratch, list, ", ", sbp_print(c->scratch, "%" PRId64, held));
        held = d;
    }
    return sbp_join(c->scratch, list, " or ",
                    sbp_print(c->scratch, "%" PRId64, held ? held : ways.chosen));
}

sbp_ways sbp_case_find_ways(sbp_case *c, int64_t size, int64_t present, sbp_logged_degree degree)
{
    ways_search s = {.c = c, .most = size, .reasons = ""};
    bool splits_heads =
        degree == SBP_DEGREE_TENSOR || degree == SBP_DEGREE_SEQUENCE || degree == SBP_DEGREE_MODEL;
    if (!present)
        present = USUAL_WAYS;
    if (c->model && splits_heads)
        take_in_model(&s, present, degree);
    sbp_ways ways = {.most = s.most, .chosen = sbp_gcd(s.most, present)};
    ways.words = sbp_print(c->scratch, "%s%s%s", list_ways(c, ways),
                           *s.reasons ? ", for the config's " : "", s.reasons);
    return ways;
}

/* The first other axis that can take the devices which `axis` gives up; or -1. */
static int find_taker(const sbp_case *c, const sbp_layout *layout, int axis, int64_t ways,
                      sbp_mesh *out)
{
    for (int a = 0; a < c->mesh.axes; a++) {
        if (a == axis)
            continue;
        *out = c->mesh;
        out->size[a] *= c->mesh.size[axis] / (int)ways;
        out->size[axis] = (int)ways;
        if (!sbp_is_split(layout->on[a]) ||
            sbp_split_is_allowed(SBP_SPLITS_EVEN, c->shapes, out, layout))
            return a;
    }
    return -1;
}

void sbp_case_offer_resize(sbp_case *c, const sbp_layout *layout, int axis, sbp_ways ways)
{
    sbp_mesh mesh;
    bool is_whole = c->shapes && c->mesh.axes > 1 && c->mesh.axes == layout->axes;
    const char *code = NULL;
    if (is_whole && find_taker(c, layout, axis, ways.chosen, &mesh) >= 0)
        code = c->dialect->resize(c, &mesh, axis, ways.chosen);
    else if (!is_whole && layout->axes <= 2)
        code = c->dialect->resize(c, NULL, axis, ways.chosen);
    const char *text = sbp_print(
        c->scratch, "give %s a size of %s",
        layout->axes ? sbp_case_axes_text(c, 1U << axis) : "tensor parallelism", ways.words);
    if (!code) {
        sbp_case_note(c, "or %s", text);
        return;
    }
    sbp_fix *fix = sbp_case_fix(c, "%s", text);
    fix->code = code;
    fix->traffic_bytes = 0;
}

/* `flag` has a $ for the number. */
static const char *with_number(const sbp_case *c, const char *flag, int64_t number)
{
    const char *mark = strchr(flag, '$');
    return sbp_print(c->arena, "%.*s%" PRId64 "%s", (int)(mark - flag), flag, number, mark + 1);
}

static void offer(sbp_case *c, const char *text, const char *code)
{
    if (code)
        sbp_case_fix(c, "%s", text)->code = code;
    else
        sbp_case_note(c, "%s", text);
}

static void offer_degree(sbp_case *c, int64_t size, sbp_logged_degree degree)
{
    const char *const *flags = c->dialect->degree_flag;
    int64_t present = c->incident->ways;
    sbp_ways ways = sbp_case_find_ways(c, sbp_max(1, size), present, degree);
    if (degree == SBP_DEGREE_MODEL)
        ways.chosen = sbp_gcd(ways.chosen, USUAL_WAYS);
    const char *code = flags[degree] ? with_number(c, flags[degree], ways.chosen) : NULL;
    offer(c,
          sbp_print(c->scratch, "use %s %s parallel size %s",
                    degree == SBP_DEGREE_EXPERT ? "an" : "a", degrees[degree],
                    size ? sbp_print(c->scratch, "of %s", ways.words)
                         : "that divides them; 1 always does"),
          code);
    if (degree == SBP_DEGREE_TENSOR && present > ways.chosen && c->dialect->has_uneven_stages)
        offer(c,
              sbp_print(c->scratch, "to keep the model on %" PRId64 " devices, add pipeline stages",
                        present),
              sbp_print(c->arena, "%s %s", code,
                        with_number(c, flags[SBP_DEGREE_PIPELINE], present / ways.chosen)));
}

static void offer_padding(sbp_case *c, int64_t size, sbp_logged_quantity quantity)
{
    bool is_guess = quantity == SBP_QUANTITY_UNNAMED;
    const char *flag = c->dialect->size_flag[is_guess ? SBP_QUANTITY_VOCABULARY : quantity];
    int64_t padded = sbp_round_up(size, c->incident->ways);
    offer(c,
          sbp_print(c->scratch, "%spad it to %s", is_guess ? "if it is the vocabulary, " : "",
                    sbp_count_text(padded).text),
          flag ? with_number(c, flag, padded) : NULL);
}

void sbp_case_check_config(sbp_case *c, int64_t size, sbp_logged_quantity quantity)
{
    int64_t configured = size_in(c->model, quantity);
    if (configured && configured != size && size != c->model->key_value_heads) {
        sbp_case_note(c, "the config was not used: it has %s", count_text(c, configured, quantity));
        c->model = NULL;
    }
}

/* A bare number is named by the config, and a bare name gets its number there. */
static sbp_logged_quantity settle_quantity(sbp_case *c, int64_t *size)
{
    sbp_logged_quantity quantity = c->incident->quantity;
    for (int q = 1; q < SBP_QUANTITIES && !quantity && *size; q++)
        if (size_in(c->model, q) == *size && q != SBP_QUANTITY_LAYERS)
            quantity = q;
    if (!*size)
        *size = size_in(c->model, quantity);
    if (c->model && !quantity)
        sbp_case_note(c, "none of the config's sizes is %s", sbp_count_text(*size).text);
    if (quantity <= SBP_QUANTITY_EXPERTS)
        sbp_case_check_config(c, *size, quantity);
    return quantity;
}

void sbp_judge_indivisible(sbp_case *c)
{
    const sbp_incident *in = c->incident;
    int64_t size = in->size;
    bool has_config = c->model != NULL;
    sbp_logged_quantity quantity = settle_quantity(c, &size);
    const char *degree = degrees[in->degree];
    if (!quantity)
        sbp_case_cause(c, "%s does not divide by %" PRId64 ", the %s parallel size",
                       sbp_count_text(size).text, in->ways, degree);
    else
        sbp_case_cause(c, "%s do not split %s, as %s parallelism needs",
                       size ? count_text(c, size, quantity)
                            : sbp_print(c->scratch, "the %s", quantities[quantity].counted),
                       in->ways ? sbp_print(c->scratch, "%" PRId64 " ways", in->ways) : "evenly",
                       degree);
    bool is_padded = size && in->ways &&
                     (quantities[quantity].is_padded || (!quantity && size >= LEAST_VOCABULARY));
    if (is_padded)
        offer_padding(c, size, quantity);
    bool can_share = sbp_gcd(size, in->ways) > 1;
    if (!is_padded || (can_share && in->degree == SBP_DEGREE_TENSOR) ||
        (!c->finding->fixes.count && c->dialect->degree_flag[in->degree]))
        offer_degree(c, size, in->degree);
    if (!has_config &&
        (in->degree == SBP_DEGREE_TENSOR || (!size && quantity < SBP_QUANTITY_SEQUENCE)))
        sbp_case_note(c, "give the model's --config to check %s",
                      size ? "its other sizes too" : "which sizes work");
}
