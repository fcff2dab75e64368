/* One message of a log, as it was printed. docs/debugging.md lists the forms. */
#ifndef SBP_DIAGNOSE_LOGS_INCIDENT_H
#define SBP_DIAGNOSE_LOGS_INCIDENT_H

#include "diagnose/finding.h"
#include "diagnose/logs/dialect.h"
#include "models/facts.h"

#define SBP_MAX_LOGGED_OPERANDS 64

typedef enum {
    /* OneFlow's own */
    SBP_INCIDENT_MISMATCH, /* "can't find available sbp signature", with its candidates */
    SBP_INCIDENT_BARE_CHECK,
    SBP_INCIDENT_FILTERED,
    SBP_INCIDENT_NO_ROUTE,
    SBP_INCIDENT_TWO_PLACEMENTS,
    SBP_INCIDENT_LOCAL_RESHAPE,
    SBP_INCIDENT_LOCAL_SHAPE,
    /* Of any framework. judges/judges.h says which fields each has. */
    SBP_INCIDENT_ADVISED,
    SBP_INCIDENT_TOO_SMALL,
    SBP_INCIDENT_UNEVEN,
    SBP_INCIDENT_LAYOUT_COUNT,
    SBP_INCIDENT_RESHAPE,
    SBP_INCIDENT_PART_OF_HEAD,
    SBP_INCIDENT_DISAGREE,
    SBP_INCIDENT_NEEDS_WHOLE,
    SBP_INCIDENT_IN_PLACE,
    SBP_INCIDENT_REMATERIALIZED,
    SBP_INCIDENT_INDIVISIBLE
} sbp_incident_kind;

/* What a log leaves out is NULL, a number 0, a layout or mesh without axes, or a shape of -1
 * dimensions. */
#define SBP_NO_SHAPE ((sbp_shape){.dims = -1})

typedef struct {
    const char *name;
    sbp_layout layout;
    sbp_shape shape;
    bool is_marked; /* "[ transfer disabled ]" */
} sbp_logged_input;

typedef struct {
    const char *code; /* that makes it, in Python */
    sbp_placement placement;
    int position; /* among the op's arguments, or -1 */
} sbp_logged_placement;

typedef enum {
    SBP_CHOICE_UNSAID, /* there is no "select idx" line */
    SBP_CHOICE_NONE,
    SBP_CHOICE_MADE
} sbp_choice;

typedef struct {
    SBP_LIST(sbp_logged_input) inputs;
    SBP_LIST(const sbp_row *) rows; /* interned, and each listed once */
    sbp_choice choice;
    const sbp_row *chosen; /* NULL if that row was left out */
    bool rows_are_1d;      /* each holds for any one mesh axis */
    bool rows_are_whole;
    bool has_head, has_tail; /* the op's name; the layouts of all inputs */
    bool has_ending;         /* the tail goes on past where a last marker would stand */
    bool chose_its_input;    /* the debug print shows that, even if the row is left out */
    bool is_debug_print, is_raised;
    bool has_old_header; /* that of 0.7 and 0.8 */
} sbp_mismatch;

typedef struct {
    sbp_incident_kind kind;
    const sbp_log_dialect *dialect; /* NULL for an error that is not known */
    const sbp_advice *advice;
    const char *wording; /* the phrase that it was found by; static */
    const char *op;
    int64_t line, count;
    int64_t cut_count; /* of the repeats, those that lack a part */
    int version;       /* OneFlow's, as 801 for 0.8.1; or 0 */
    sbp_mesh mesh;
    sbp_mismatch mismatch;
    /* Of the other kinds. Pairs are in the message's order. */
    const char *tensor;
    sbp_shape shape, other_shape, local[2];
    sbp_layout layout[2];
    sbp_spec_order order[2];
    sbp_logged_placement placement[2];
    const char *axis_name[SBP_MAX_AXES]; /* JAX names axes even where it gives no mesh */
    const char *idle_axes; /* " a b ": those of size 1, left out of a mesh with too many; or NULL */
    const char *device;    /* "cuda" */
    const sbp_dtype *dtype; /* static; one of the same size */
    int dim;                /* that could not be split, or -1 */
    int64_t size, ways;
    sbp_logged_quantity quantity;
    sbp_logged_degree degree;
    enum { SBP_INPUTS_BROADCAST, SBP_INPUTS_ALIKE, SBP_INPUTS_UNRELATED } inputs_are;
    bool is_layout_fixed; /* the user's function is written for it */
    const char *detail[3];
} sbp_incident;

#define SBP_INCIDENT_INIT(at_line)                                                                 \
    (sbp_incident)                                                                                 \
    {                                                                                              \
        .line = (at_line), .count = 1, .shape = SBP_NO_SHAPE, .other_shape = SBP_NO_SHAPE,         \
        .local = {SBP_NO_SHAPE, SBP_NO_SHAPE}, .dim = -1                                           \
    }

typedef SBP_LIST(sbp_incident) sbp_incidents;

/* Adds a finding for each incident that `options` selects. Fails if a flag fits none of them.
 * `model` is that of their config, or NULL. */
sbp_status sbp_diagnose_incidents(sbp_findings *findings, const sbp_incidents *incidents,
                                  const sbp_diagnose_options *options, const sbp_model_facts *model,
                                  sbp_error *err);

#endif
