#include "formats/json_memory.h"

#include <pthread.h>

/* jansson has one allocator for the process. Ours passes the program's own calls on to the one that
 * it replaced. */
static json_malloc_t program_malloc;
static json_free_t program_free;
static _Thread_local sbp_arena *lender;

static void *allocate(size_t size_bytes)
{
    sbp_arena *arena = lender;
    if (!arena)
        return program_malloc(size_bytes);
    lender = NULL; /* in case it unwinds */
    void *memory = sbp_alloc(arena, size_bytes, 1);
    lender = arena;
    return memory;
}

static void release(void *memory)
{
    if (!lender)
        program_free(memory);
}

static void install(void)
{
    json_get_alloc_funcs(&program_malloc, &program_free);
    json_set_alloc_funcs(allocate, release);
}

/* jansson may stay loaded after this library. */
__attribute__((destructor)) static void uninstall(void)
{
    json_malloc_t current = NULL;
    json_get_alloc_funcs(&current, NULL);
    if (current == allocate)
        json_set_alloc_funcs(program_malloc, program_free);
}

static void lend(sbp_arena *arena)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install);
    lender = arena;
}

json_t *sbp_json_load(sbp_arena *arena, sbp_bytes text, size_t flags, json_error_t *problem)
{
    lend(arena);
    json_t *json = json_loadb(text.data, text.size, flags, problem);
    lend(NULL);
    return json;
}

sbp_text sbp_json_scalar_text(sbp_arena *scratch, const json_t *scalar)
{
    sbp_text text = {0};
    lend(scratch);
    json_dumpb(scalar, text.text, sizeof text.text - 1, JSON_ENCODE_ANY);
    lend(NULL);
    return text;
}
