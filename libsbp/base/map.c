#include "libsbp/base/map.h"

#include <stdalign.h>
#include <stdint.h>
#include <string.h>

typedef struct sbp_map_entry {
    uint64_t hash;
    size_t size_bytes;
    void *value;
    alignas(max_align_t) unsigned char key[];
} map_entry;

static uint64_t stir(uint64_t state, uint64_t word)
{
    state = (state ^ word) * 0x9e3779b97f4a7c15U;
    return state ^ (state >> 29);
}

/* Most keys are a few words. Others are whole cost tables, and for those four independent lanes
 * keep the multiplier busy. */
static uint64_t hash_bytes(const unsigned char *bytes, size_t size)
{
    uint64_t hash = size;
    uint64_t word[4];
    if (size >= 2 * sizeof word) {
        uint64_t lane[4] = {size, 1, 2, 3};
        for (; size >= sizeof word; bytes += sizeof word, size -= sizeof word) {
            memcpy(word, bytes, sizeof word);
            for (int i = 0; i < 4; i++)
                lane[i] = stir(lane[i], word[i]);
        }
        hash = stir(stir(lane[0], lane[1]), stir(lane[2], 2 * lane[3]));
    }
    for (; size >= sizeof *word; bytes += sizeof *word, size -= sizeof *word) {
        memcpy(word, bytes, sizeof *word);
        hash = stir(hash, *word);
    }
    for (*word = 0; size > 0; size--)
        *word = *word << 8 | *bytes++;
    return stir(hash, *word);
}

/* Open addressing: the key's place, or the empty one where it belongs. */
static map_entry **probe(const sbp_map *map, uint64_t hash, const void *key, size_t size)
{
    for (size_t i = hash;; i++) {
        map_entry **place = &map->entries[i & (map->capacity - 1)];
        const map_entry *e = *place;
        if (!e || (e->hash == hash && e->size_bytes == size &&
                   (size == 0 || memcmp(e->key, key, size) == 0)))
            return place;
    }
}

static void grow(sbp_map *map)
{
    sbp_map larger = *map;
    larger.capacity = map->capacity ? 4 * map->capacity : 32;
    larger.entries = SBP_NEW(map->arena, map_entry *, larger.capacity);
    for (size_t i = 0; i < map->capacity; i++) {
        map_entry *e = map->entries[i];
        if (e)
            *probe(&larger, e->hash, e->key, e->size_bytes) = e;
    }
    *map = larger;
}

static map_entry *find_or_add(sbp_map *map, const void *key, size_t size)
{
    if (2 * map->count >= map->capacity)
        grow(map);
    uint64_t hash = hash_bytes(key, size);
    map_entry **place = probe(map, hash, key, size);
    if (!*place) {
        map_entry *e = sbp_alloc(map->arena, 1, sizeof *e + size);
        e->hash = hash;
        e->size_bytes = size;
        if (size)
            memcpy(e->key, key, size);
        *place = e;
        map->count++;
    }
    return *place;
}

void **sbp_map_slot(sbp_map *map, const void *key, size_t size_bytes)
{
    return &find_or_add(map, key, size_bytes)->value;
}

void *sbp_map_find(const sbp_map *map, const void *key, size_t size_bytes)
{
    const map_entry *e =
        map->count ? *probe(map, hash_bytes(key, size_bytes), key, size_bytes) : NULL;
    return e ? e->value : NULL;
}

void **sbp_name_slot(sbp_map *map, const char *name)
{
    return sbp_map_slot(map, name, strlen(name));
}

void *sbp_name_find(const sbp_map *map, const char *name)
{
    return sbp_map_find(map, name, strlen(name));
}

const void *sbp_intern(sbp_map *map, const void *data, size_t size_bytes)
{
    return find_or_add(map, data, size_bytes)->key;
}
