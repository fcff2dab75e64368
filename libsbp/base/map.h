/* A hash map from byte strings to pointers, for lookups, memos and interning. It cannot be
 * iterated, so results never depend on hashes or addresses. A struct used as a key must have no
 * padding. */
#ifndef SBP_LIBSBP_BASE_MAP_H
#define SBP_LIBSBP_BASE_MAP_H

#include "libsbp/base/arena.h"

typedef struct {
    sbp_arena *arena; /* set this, and leave the rest zero */
    struct sbp_map_entry **entries;
    size_t count, capacity;
} sbp_map;

/* The place of the key's value, NULL at first. The key is copied, and the place never moves. */
void **sbp_map_slot(sbp_map *map, const void *key, size_t size_bytes);

/* The key's value, or NULL. */
void *sbp_map_find(const sbp_map *map, const void *key, size_t size_bytes);

/* The same two, with a text as the key. */
void **sbp_name_slot(sbp_map *map, const char *name);
void *sbp_name_find(const sbp_map *map, const char *name);

/* The map's one copy of these bytes: equal contents give equal pointers. */
const void *sbp_intern(sbp_map *map, const void *data, size_t size_bytes);

#endif
