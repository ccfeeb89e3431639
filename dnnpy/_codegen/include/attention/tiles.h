// Deals the work out. The rows of one sequence and KV head are its (query, head) pairs, so the GROUP
// heads that share keys share a tile. A work-group takes TILE_ROWS rows and one split of their keys.
//
//              keys that the tile sees
//             | split 0 | split 1 | 2 |        SPLITS = 4: the fourth work-group has nothing to do
//   q0 head 0 |         |         |   |
//   q0 head 1 |         |         |   |        TILE_ROWS = 4, GROUP = 2
//   q1 head 0 |         |         |   |
//   q1 head 1 |         |         |   |
//
// The splits divide the keys that exist at run time, so a short sequence in a long cache has few.

#include "_codegen/include/attention/mask.h"

typedef struct {
    Sequence sequence;
    uidx index;
    idx kv_head, first_row, rows;
    idx split, splits;
    KeyRange keys;    // of this split
    KeyRange common;  // those of them that every row sees, but for the mask tensor
} Tile;

#define has_work(tile) ((tile).rows > 0 && (tile).split < (tile).splits)
// PoCL miscompiles barriers that follow a return. There an idle work-group runs on, with no keys.
#define may_leave(tile) (IS_GPU && !has_work(tile))

#if HAS_query_offsets
// Adding the index leaves room for each sequence's partial tile, with no sum over those before it.
#define first_tile_of(index) (first_token_of(index) * GROUP / TILE_ROWS + (index))
#endif

INLINE Tile tile_at(PARAMS, uidx index, idx split) {
    Tile tile;
    tile.index = index, tile.split = split, tile.kv_head = index % KV_HEADS;
    // Backwards, so that the longest tiles of a causal problem start first.
    const idx place = ((uidx)TILES - 1 - index) / KV_HEADS;
#if HAS_query_offsets
    idx owner = 0;
    for (idx end = SEQUENCES; end - owner > 1;) {
        const idx middle = owner + (end - owner) / 2;
        if (first_tile_of(middle) <= place) owner = middle; else end = middle;
    }
    const idx number = place - first_tile_of(owner);
#else
    const uidx per_sequence = CEIL_DIV((uidx)M * GROUP, TILE_ROWS);
    const idx owner = place / per_sequence, number = place % per_sequence;
#endif
    tile.sequence = sequence_at(ARGS, owner);
    const idx rows = tile.sequence.queries * GROUP;
    const bool exists = number >= 0 && number < CEIL_DIV(rows, TILE_ROWS);
    tile.first_row = exists ? number * TILE_ROWS : 0;
    tile.rows = exists ? SMALLER_INDEX(rows - tile.first_row, TILE_ROWS) : 0;

    const KeyRange top = visible_keys(tile.sequence, tile.first_row / GROUP);
    const KeyRange bottom = visible_keys(tile.sequence, (tile.first_row + tile.rows - 1) / GROUP);
    const uidx count = exists ? max(bottom.end - top.first, (idx)0) : 0;
    const uidx wanted = CLAMPED_INDEX(CEIL_DIV(count, (uidx)SPLITS_TO_FILL), MIN_SPLIT_KEYS, MAX_SPLIT_KEYS);
    const uidx share = max(wanted, CEIL_DIV(count, (uidx)SPLITS));
    const uidx length = CEIL_DIV(share, TILE_KEYS) * TILE_KEYS, before = min(split * length, count);
    tile.splits = max(CEIL_DIV(count, length), (uidx)1);
    tile.keys.first = top.first + before;
    tile.keys.end = tile.keys.first + min(length, count - before);
    tile.common.first = bottom.first;
    tile.common.end = min(top.end, tile.keys.end);
    return tile;
}

// Neighbouring work-groups take the same keys of different heads, which often lie side by side.
INLINE Tile tile_of_group(PARAMS, uint group) {
    const uint rest = group / KV_HEADS;
    return tile_at(ARGS, rest / (uint)SPLITS * KV_HEADS + group % KV_HEADS, rest % (uint)SPLITS);
}

// A work-item's share of the indices below `count`.
#define FOR_SHARE(at, count) \
    for (uint round = 0, at = get_local_id(0); round < CEIL_DIV(count, THREADS); round++, at += THREADS) \
        if ((count) % THREADS == 0 || at < (count))

// A tile's spare rows repeat its last.
INLINE Row row_of(Tile tile, idx r) {
    const uidx pair = tile.first_row + min(r, tile.rows - 1);
    Row row = {
        tile.sequence.index, query_batch_of(tile.sequence), tile.kv_head * GROUP + pair % GROUP,
        tile.sequence.first_token + pair / GROUP, visible_keys(tile.sequence, pair / GROUP)};
    row.keys.end = min(row.keys.end, tile.keys.end);
    return row;
}

// Whether every row sees all the TILE_KEYS keys from `key` on.
#if HAS_mask
#define is_unmasked(tile, key) false
#else
#define is_unmasked(tile, key) ((key) >= (tile).common.first && (key) + TILE_KEYS <= (tile).common.end)
#endif
