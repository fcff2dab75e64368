/* How every sbp function reports failure. The library never prints and never exits. */
#ifndef SBP_ERROR_H
#define SBP_ERROR_H

#if defined(__cplusplus)
#define SBP_API extern "C" __attribute__((visibility("default")))
#else
#define SBP_API __attribute__((visibility("default")))
#endif

#define SBP_VERSION "0.1.0"

typedef enum {
    SBP_OK = 0,
    SBP_ERR_INPUT,      /* a bad argument, config or file */
    SBP_ERR_INFEASIBLE, /* the input is well formed, and no plan meets it */
    SBP_ERR_NOMEM,
    SBP_ERR_IO,       /* a write failed */
    SBP_ERR_COMM,     /* communication failed, perhaps on this rank alone: abort the job */
    SBP_ERR_DIVERGED, /* the loss or its gradient is not finite */
    SBP_ERR_UNSOLVED  /* the search ended without an answer, though there may be one */
} sbp_status;

/* Filled in on failure only. Every `err` argument may be NULL. */
typedef struct {
    sbp_status status;
    char message[1024]; /* where, what, and what would work */
} sbp_error;

#endif
