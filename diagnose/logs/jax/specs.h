/* JAX's and XLA's shardings, which list the mesh axes of each dimension. They are read into one of
 * an incident's two layouts. An axis gets its number from the mesh, or else when it first comes. */
#ifndef SBP_DIAGNOSE_LOGS_JAX_SPECS_H
#define SBP_DIAGNOSE_LOGS_JAX_SPECS_H

#include "diagnose/logs/scan.h"

/* Forgets what an earlier scan read, and takes the mesh from the message or the log. */
void sbp_specs_begin(sbp_incident *out, const sbp_message *m);

/* Gives both layouts all the axes that have come. A mesh that lacks one was not this message's. */
void sbp_specs_end(sbp_incident *out);

/* "P('data', None)", "('data', ('a', 'b'))" or "[{'data', 'model'}, {}]". */
bool sbp_scan_spec(const char **at, sbp_incident *out, int side, sbp_arena *arena);

/* "f32[8@data,16@(a,b)]"; also sets that side's shape. */
bool sbp_scan_array_type(const char **at, sbp_incident *out, int side, sbp_arena *arena);

/* The spec at `at` as code, or NULL. Axis `name` keeps its first `kept` uses. The next becomes
 * `other`, and any after that goes. Both names may be NULL. */
const char *sbp_respell_spec(const char *at, const char *name, int kept, const char *other,
                             sbp_arena *arena);

#endif
