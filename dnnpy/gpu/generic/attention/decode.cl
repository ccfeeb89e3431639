// Attention for few rows and many keys, where reading the cache sets the pace. Keys and values go
// from memory straight to registers, once for all the tile's rows.
//
//           | 8 columns | 8 columns |
//   key 0   |     0     |     1     |        LANES = 2, KEY_LANES = 2, STEPS = 2
//   key 1   |     2     |     3     |        (work-items)
//   key 2   |     0     |     1     |
//   key 3   |     2     |     3     |
//
// LANES       work-items across a head
// STEPS       keys that a work-item loads at once. The next keys load while these values are summed,
//             and the values while the scores are made.
//
// The lanes' parts of each dot product meet in local memory. Each row of work-items keeps a softmax
// of its own keys, and those are merged at the end.

#include "_codegen/include/attention/combine.h"
#include "_codegen/include/attention/paging.h"

#define KEY_LANES (THREADS / LANES)
#define PITCH (LANES + 1)  // odd, to spread a column over the banks
#define DOT_FLOATS (TILE_ROWS * TILE_KEYS * PITCH)

typedef struct { key_words words; float scale; } KeyChunk;
typedef struct { value_words words; float scale; } ValueChunk;

#define FETCH(t, chunks, column)                                                    \
    UNROLL for (int s = 0; s < STEPS; s++) {                                        \
        const idx b = flat_page(tile, slots[s]), i = slots[s].index;                \
        chunks[s].words = t##_get_words(b, i, column);                              \
        chunks[s].scale = t##_scales_load(b, i, column);                            \
    }
#define FIND_SLOTS(first) \
    UNROLL for (int s = 0; s < STEPS; s++) slots[s] = slot_of(ARGS, tile, (first) + s * KEY_LANES + key_lane)

INLINE float dot8(float8 a, float8 b) {
    return a.s0 * b.s0 + a.s1 * b.s1 + a.s2 * b.s2 + a.s3 * b.s3 + a.s4 * b.s4 + a.s5 * b.s5 +
           a.s6 * b.s6 + a.s7 * b.s7;
}

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void attention(PARAMS) {
    local float dots[DOT_FLOATS > 10 * THREADS ? DOT_FLOATS : 10 * THREADS] __attribute__((aligned(32)));
    local float scores[TILE_ROWS][TILE_KEYS];
    const Tile tile = tile_of_group(ARGS, get_group_id(0));
    if (may_leave(tile)) return;
    const int item = get_local_id(0), lane = (uint)item % LANES, key_lane = (uint)item / LANES;
    // Lanes past the head's end repeat its last columns.
    const int key_column = min(lane * 8, HEAD_SIZE - 8), value_column = min(lane * 8, VALUE_SIZE - 8);

    Slot slots[STEPS];
    KeyChunk keys[STEPS];
    ValueChunk values[STEPS];
    if (tile.keys.first < tile.keys.end) {
        FIND_SLOTS(tile.keys.first);
        FETCH(key, keys, key_column)
    }
    float8 queries[TILE_ROWS];
    Partial totals[TILE_ROWS];
    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        const Row row = row_of(tile, r);
        queries[r] = has_work(tile) ? read_query(ARGS, flat_head(row), row.token, key_column) : 0;
        totals[r] = EMPTY_PARTIAL;
    }

    for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS) {
        FETCH(value, values, value_column)
        FIND_SLOTS(first + TILE_KEYS);
        UNROLL for (int s = 0; s < STEPS; s++) {
            const float8 key = key_decode_words(keys[s].words);
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                dots[(r * TILE_KEYS + s * KEY_LANES + key_lane) * PITCH + lane] =
                    dot8(queries[r], key) * keys[s].scale;
        }
        FETCH(key, keys, key_column)
        barrier(CLK_LOCAL_MEM_FENCE);

        FOR_SHARE(at, TILE_ROWS * TILE_KEYS) {
            const int r = at / TILE_KEYS, k = at % TILE_KEYS;
            float dot = 0;
            UNROLL for (int i = 0; i < HEAD_SIZE / 8; i++) dot += dots[at * PITCH + i];
            // Each row of work-items finds its keys side by side.
            scores[r][k % KEY_LANES * STEPS + k / KEY_LANES] = masked_score(ARGS, row_of(tile, r), first + k, dot);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        float weights[TILE_ROWS][STEPS];
        UNROLL for (int r = 0; r < TILE_ROWS; r++) {
            float largest = -INFINITY;
            UNROLL for (int s = 0; s < STEPS; s++)
                largest = fmax(largest, weights[r][s] = scores[r][key_lane * STEPS + s]);
            totals[r].values *= raise_max(&totals[r].softmax, largest);
            UNROLL for (int s = 0; s < STEPS; s++)
                totals[r].softmax.sum += weights[r][s] = weight_of(totals[r].softmax, weights[r][s]);
        }
        UNROLL for (int s = 0; s < STEPS; s++) {
            const float8 value = value_decode_words(values[s].words);
            UNROLL for (int r = 0; r < TILE_ROWS; r++)
                totals[r].values += weights[r][s] * values[s].scale * value;
        }
    }

    UNROLL for (int r = 0; r < TILE_ROWS; r++) {
        const Partial total = merged_in_group(totals[r], KEY_LANES, LANES, dots);
        if (key_lane == 0) store_split(ARGS, tile, r, lane * 8, total);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
