#include "libsbp/base/arena.h"

#include <assert.h>
#include <limits.h>
#include <stdalign.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Under AddressSanitizer each allocation is a block of its own, so that overruns are seen. */
#ifdef SBP_SANITIZED
enum { BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 32 * 1024 };
#endif

typedef struct arena_block {
    struct arena_block *next;
    alignas(max_align_t) char data[];
} arena_block;

typedef struct deferred {
    struct deferred *next;
    void (*release)(void *);
    void *resource;
} deferred;

struct sbp_arena {
    arena_block *blocks;
    char *unused;
    size_t unused_bytes;
    deferred *deferred;
    sbp_arena *root, *parent, *first_child, *sibling;
    sbp_trap *trap; /* on the root only, as are the next */
    bool is_rationed;
    double ration_bytes; /* that are left */
};

_Noreturn void sbp_arena_unwind(sbp_arena *arena)
{
    while (!arena->root->trap && arena->root->parent) /* the other thread has done with it */
        arena = arena->root->parent;
    assert(arena->root->trap && "allocation outside SBP_GUARD");
    longjmp(arena->root->trap->jump, 1);
}

sbp_arena *sbp_trap_enter(sbp_trap *trap, sbp_arena *arena)
{
    if (arena) {
        trap->root = arena->root;
        trap->outer = arena->root->trap;
        arena->root->trap = trap;
    }
    return arena;
}

void sbp_trap_leave(sbp_trap *trap)
{
    trap->root->trap = trap->outer;
}

sbp_arena *sbp_arena_create(void)
{
    sbp_arena *arena = calloc(1, sizeof *arena);
    if (arena)
        arena->root = arena;
    return arena;
}

sbp_arena *sbp_arena_child(sbp_arena *parent)
{
    sbp_arena *child = sbp_arena_create();
    if (!child)
        sbp_arena_unwind(parent);
    child->root = parent->root;
    child->parent = parent;
    child->sibling = parent->first_child;
    parent->first_child = child;
    return child;
}

sbp_arena *sbp_arena_apart(sbp_arena *parent)
{
    sbp_arena *child = sbp_arena_child(parent);
    child->root = child;
    return child;
}

static void destroy(sbp_arena *arena)
{
    for (sbp_arena *child = arena->first_child, *next; child; child = next) {
        next = child->sibling;
        destroy(child);
    }
    for (const deferred *d = arena->deferred; d; d = d->next)
        d->release(d->resource);
    for (arena_block *b = arena->blocks, *next; b; b = next) {
        next = b->next;
        free(b);
    }
    free(arena);
}

void sbp_arena_free(sbp_arena *arena)
{
    if (!arena)
        return;
    if (arena->parent) {
        sbp_arena **link = &arena->parent->first_child;
        while (*link != arena)
            link = &(*link)->sibling;
        *link = arena->sibling;
    }
    destroy(arena);
}

static void *new_block(sbp_arena *arena, size_t size_bytes)
{
    arena_block *b = calloc(1, sizeof *b + size_bytes);
    if (!b)
        return NULL;
    b->next = arena->blocks;
    arena->blocks = b;
    return b->data;
}

static void *try_alloc(sbp_arena *arena, size_t size_bytes)
{
    if (size_bytes + 1 > BLOCK_BYTES / 4)
        return new_block(arena, size_bytes);
    size_t align = alignof(max_align_t);
    size_bytes = size_bytes ? (size_bytes + align - 1) / align * align : align;
    if (size_bytes > arena->unused_bytes) {
        /* Many arenas hold little, and zeroing a whole block would be most of their cost. */
        size_t block_bytes = arena->unused ? BLOCK_BYTES : size_bytes + BLOCK_BYTES / 16;
        char *fresh = new_block(arena, block_bytes);
        if (!fresh)
            return NULL;
        arena->unused = fresh;
        arena->unused_bytes = block_bytes;
    }
    void *memory = arena->unused;
    arena->unused += size_bytes;
    arena->unused_bytes -= size_bytes;
    return memory;
}

void sbp_arena_spend(sbp_arena *arena, double bytes)
{
    if (arena->root->is_rationed && (arena->root->ration_bytes -= bytes) < 0)
        sbp_arena_unwind(arena);
}

void sbp_arena_ration(sbp_arena *arena, double bytes)
{
    arena->root->is_rationed = true;
    arena->root->ration_bytes = bytes;
}

bool sbp_arena_end_ration(sbp_arena *arena)
{
    arena->root->is_rationed = false;
    return arena->root->ration_bytes < 0;
}

void *sbp_alloc(sbp_arena *arena, size_t count, size_t size_bytes)
{
    size_t total = 0;
    sbp_arena_spend(arena, (double)count * (double)size_bytes);
    if (__builtin_mul_overflow(count, size_bytes, &total) || total > SIZE_MAX / 4)
        sbp_arena_unwind(arena);
    void *memory = try_alloc(arena, total);
    if (!memory)
        sbp_arena_unwind(arena);
    return memory;
}

void sbp_arena_defer(sbp_arena *arena, void (*release)(void *), void *resource)
{
    deferred *d = try_alloc(arena, sizeof *d);
    if (!d) {
        release(resource);
        sbp_arena_unwind(arena);
    }
    *d = (deferred){.next = arena->deferred, .release = release, .resource = resource};
    arena->deferred = d;
}

void *sbp_copy(sbp_arena *arena, const void *data, size_t size_bytes)
{
    void *copy = sbp_alloc(arena, 1, size_bytes);
    if (size_bytes)
        memcpy(copy, data, size_bytes);
    return copy;
}

char *sbp_vprint(sbp_arena *arena, const char *format, va_list args)
{
    va_list again;
    va_copy(again, args);
    int length = vsnprintf(NULL, 0, format, again);
    va_end(again);
    if (length < 0)
        sbp_arena_unwind(arena);
    char *text = sbp_alloc(arena, (size_t)length + 1, 1);
    vsnprintf(text, (size_t)length + 1, format, args);
    return text;
}

char *sbp_print(sbp_arena *arena, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    char *text = sbp_vprint(arena, format, args);
    va_end(args);
    return text;
}

void *sbp_grow(sbp_arena *arena, void *items, int count, int *capacity, size_t size_bytes)
{
    if (count < *capacity) {
        memset((char *)items + (size_t)count * size_bytes, 0, size_bytes);
        return items;
    }
    if (count > INT_MAX / 2)
        sbp_arena_unwind(arena);
    int larger = count ? 2 * count : 4;
    void *grown = sbp_alloc(arena, (size_t)larger, size_bytes);
    if (count)
        memcpy(grown, items, (size_t)count * size_bytes);
    *capacity = larger;
    return grown;
}
