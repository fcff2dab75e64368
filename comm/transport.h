/* A transport is a table of collectives over contiguous pieces. MPI launches the ranks and
 * introduces them to each other, whichever transport then moves the data. */
#ifndef SBP_COMM_TRANSPORT_H
#define SBP_COMM_TRANSPORT_H

#include <mpi.h>

#include "libsbp/route.h"

/* The ranks that differ only along some mesh axes. */
typedef struct {
    int size, index; /* of this rank in it */
    int first_rank;  /* tells it from the other groups of those axes */
    bool connected;
    MPI_Comm mpi;
} sbp_group;

/* A range of elements in a buffer, for each member of the group. */
typedef struct {
    int64_t *offset, *count;
} sbp_pieces;

/* The buffers of each collective, in elements:
 *   all-reduce      send and receive have `send.count[0]`, and may be the same memory;
 *   reduce-scatter  send has every piece, in order and without gaps, and receive this rank's;
 *   all-gather      send has this rank's piece, and receive all;
 *   the others      each member gets its piece of send, and fills its piece of receive. Pieces of
 *                   send may coincide. */
typedef struct {
    sbp_collective collective;
    sbp_group *group;
    sbp_dtype dtype;
    bool takes_max; /* in place of the sum */
    sbp_pieces send, receive;
    void *state; /* the transport's */
} sbp_exchange;

typedef struct {
    sbp_status (*connect)(sbp_group *group, MPI_Comm world, sbp_error *err); /* on all of `world` */
    void (*disconnect)(void *group);
    sbp_status (*prepare)(sbp_exchange *exchange, sbp_arena *arena, sbp_error *err); /* local */
    /* The buffers are the transport's from begin to end. Neither uses the arena. */
    sbp_status (*begin)(sbp_exchange *exchange, void *receive, const void *send, sbp_error *err);
    sbp_status (*end)(sbp_exchange *exchange, sbp_error *err);
} sbp_transport;

extern const sbp_transport sbp_mpi_transport;

sbp_status sbp_mpi_check(int code, const char *what, sbp_error *err);

#endif
