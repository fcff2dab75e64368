/* Memory by lifetime. All that an object or a call allocates lives in its arena and dies with it.
 *
 * Allocation never returns NULL. When memory runs out it unwinds to the innermost SBP_GUARD on the
 * arena's root, which every public function sets up. That is safe because the arena owns
 * everything: files, parsers and other foreign resources are tied to it with sbp_arena_defer(). */
#ifndef SBP_LIBSBP_BASE_ARENA_H
#define SBP_LIBSBP_BASE_ARENA_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "libsbp/base/error.h"

typedef struct sbp_arena sbp_arena;

sbp_arena *sbp_arena_create(void);             /* a root; NULL if out of memory */
sbp_arena *sbp_arena_child(sbp_arena *parent); /* dies with `parent`, unless it is freed earlier */
void sbp_arena_free(sbp_arena *arena);         /* accepts NULL */

/* A child that another thread may use, under a guard of its own, while this one uses the parent. */
sbp_arena *sbp_arena_apart(sbp_arena *parent);

/* Calls `release(resource)` when the arena is freed, last deferred first. */
void sbp_arena_defer(sbp_arena *arena, void (*release)(void *), void *resource);

/* Between these two, this arena's root runs out of memory once `bytes` in all are allocated or
 * spent. That bounds what a small file can be made to expand to, whichever way it does so. The
 * second says whether it came to that, for the caller to word. Rations do not nest. */
void sbp_arena_ration(sbp_arena *arena, double bytes);
bool sbp_arena_end_ration(sbp_arena *arena);
void sbp_arena_spend(sbp_arena *arena, double bytes); /* for work that allocates nothing */

/* What an allocation does when memory has run out. */
__attribute__((noreturn)) void sbp_arena_unwind(sbp_arena *arena);

/* Zeroed, and aligned for any type. */
__attribute__((returns_nonnull)) void *sbp_alloc(sbp_arena *arena, size_t count, size_t size_bytes);
__attribute__((returns_nonnull)) void *sbp_copy(sbp_arena *arena, const void *data,
                                                size_t size_bytes);
__attribute__((returns_nonnull)) char *sbp_print(sbp_arena *arena, const char *format, ...)
    SBP_PRINTF(2);
__attribute__((returns_nonnull, format(printf, 2, 0))) char *
sbp_vprint(sbp_arena *arena, const char *format, va_list args);

#define SBP_NEW(arena, type, count) ((type *)sbp_alloc(arena, (size_t)(count), sizeof(type)))
#define SBP_COPY(arena, items, count) sbp_copy(arena, items, (size_t)(count) * sizeof *(items))

/* A growing array. SBP_PUSH appends a zeroed element and gives its address, which holds until the
 * next push. */
#define SBP_LIST(type)                                                                             \
    struct {                                                                                       \
        type *at; /* NOLINT(bugprone-macro-parentheses): a type takes none */                      \
        int count, capacity;                                                                       \
    }
#define SBP_PUSH(arena, list)                                                                      \
    ((list).at = sbp_grow(arena, (list).at, (list).count, &(list).capacity, sizeof *(list).at),    \
     &(list).at[(list).count++])

/* Past the last element. An empty list's `at` is NULL, to which C allows adding nothing, not even
 * 0. */
#define SBP_END(list) ((list).count ? (list).at + (list).count : (list).at)

__attribute__((returns_nonnull)) void *sbp_grow(sbp_arena *arena, void *items, int count,
                                                int *capacity, size_t size_bytes);

#define SBP_COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Sets `status` to the result of `call`, or to SBP_ERR_NOMEM if `arena` is NULL or runs out. */
#define SBP_GUARD(status, arena, err, call)                                                        \
    do {                                                                                           \
        sbp_trap trap_;                                                                            \
        if (!sbp_trap_enter(&trap_, arena)) {                                                      \
            (status) = SBP_OUT_OF_MEMORY(err);                                                     \
            break;                                                                                 \
        }                                                                                          \
        if (setjmp(trap_.jump) == 0)                                                               \
            (status) = (call);                                                                     \
        else                                                                                       \
            (status) = SBP_OUT_OF_MEMORY(err);                                                     \
        sbp_trap_leave(&trap_);                                                                    \
    } while (0)

/* The end of a public function: `call` may use a new arena of the name `arena`, which dies with it.
 */
#define SBP_RETURN_WITH_SCRATCH(arena, err, call)                                                  \
    sbp_arena *(arena) = sbp_arena_create();                                                       \
    sbp_status status_;                                                                            \
    SBP_GUARD(status_, arena, err, call);                                                          \
    sbp_arena_free(arena);                                                                         \
    return status_

/* The same where `call` makes `*out`, which then owns the arena. On failure `*out` is NULL. */
#define SBP_RETURN_CREATED(out, arena, err, call)                                                  \
    sbp_arena *(arena) = sbp_arena_create();                                                       \
    sbp_status status_;                                                                            \
    SBP_GUARD(status_, arena, err, call);                                                          \
    if (status_ != SBP_OK) {                                                                       \
        sbp_arena_free(arena);                                                                     \
        *(out) = NULL;                                                                             \
    }                                                                                              \
    return status_

typedef struct sbp_trap {
    jmp_buf jump;
    sbp_arena *root;
    struct sbp_trap *outer;
} sbp_trap;

sbp_arena *sbp_trap_enter(sbp_trap *trap, sbp_arena *arena); /* returns `arena` */
void sbp_trap_leave(sbp_trap *trap);

#endif
