/* A binary tree over the moments: node 1 is the root, and node i has children 2i and 2i + 1. */
#include "planner/solver/constrained/room.h"

#define PLENTY ((sbp_total)1 << 120)

static void recount(sbp_room *room, int64_t i)
{
    room->least[i] = sbp_total_min(room->least[2 * i], room->least[2 * i + 1]) + room->added[i];
}

sbp_room sbp_room_new(sbp_arena *arena, int moments)
{
    sbp_room room = {.moments = moments, .leaves = 1};
    while (room.leaves < moments)
        room.leaves *= 2;
    room.least = SBP_NEW(arena, sbp_total, 2 * (int64_t)room.leaves);
    room.added = SBP_NEW(arena, sbp_total, 2 * (int64_t)room.leaves);
    return room;
}

void sbp_room_set(sbp_room *room, const sbp_total *left)
{
    for (int t = 0; t < room->leaves; t++) {
        room->least[room->leaves + t] = t < room->moments ? left[t] : PLENTY;
        room->added[t] = 0;
    }
    for (int i = room->leaves - 1; i > 0; i--)
        recount(room, i);
}

static void add_to(sbp_room *room, int i, sbp_total amount)
{
    room->least[i] += amount;
    room->added[i] += amount;
}

void sbp_room_add(sbp_room *room, int begin, int end, sbp_total amount)
{
    int first = room->leaves + begin;
    int last = room->leaves + end - 1;
    add_to(room, first, amount);
    if (last != first)
        add_to(room, last, amount);
    for (; first > 1; first /= 2, last /= 2) {
        if (first / 2 != last / 2) {
            if (first % 2 == 0)
                add_to(room, first + 1, amount);
            if (last % 2 == 1)
                add_to(room, last - 1, amount);
            recount(room, last / 2);
        }
        recount(room, first / 2);
    }
}

sbp_total sbp_room_least(const sbp_room *room, int begin, int end)
{
    int first = room->leaves + begin;
    int last = room->leaves + end - 1;
    sbp_total left = room->least[first];
    sbp_total right = room->least[last];
    for (; first > 1; first /= 2, last /= 2) {
        if (first / 2 != last / 2) {
            if (first % 2 == 0)
                left = sbp_total_min(left, room->least[first + 1]);
            if (last % 2 == 1)
                right = sbp_total_min(right, room->least[last - 1]);
        }
        left += room->added[first / 2];
        right += room->added[last / 2];
    }
    return sbp_total_min(left, right);
}
