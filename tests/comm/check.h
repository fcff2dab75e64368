/* Runs routes on known values, and checks each element. It shares no code with sbp_route_try(). */
#ifndef SBP_TESTS_COMM_CHECK_H
#define SBP_TESTS_COMM_CHECK_H

#include "comm/comm.h"
#include "tests/support/support.h"

typedef struct {
    sbp_comm *comm;
    const sbp_route *route;
    sbp_arena *arena;
    sbp_reshard *reshard;
    void *from, *to; /* in the transport's memory; NULL if empty */
    int salt;        /* varies the values */
} checked_reshard;

checked_reshard check_prepare(sbp_comm *comm, const sbp_route *route);
void check_fill(checked_reshard *c, int salt);
void check_result(const checked_reshard *c); /* also that `from` is as it was */
void check_free(checked_reshard *c);

void check_route(sbp_comm *comm, const sbp_route *route); /* all of the above, once */

/* On the first ranks, for the default cluster. It lives until the tests end. */
const sbp_route *route_of(const char *shape, sbp_dtype dtype, const char *mesh, const char *from,
                          const char *to);

#endif
