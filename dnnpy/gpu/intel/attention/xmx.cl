// Flash attention on Intel's matrix engines. Both products are transposed, so that a lane holds one
// row of the tile throughout: its softmax needs no other lane, and its weights are already a B.
//
//        A: keys     B: queries^T    scores^T            A: values^T   B: weights^T    dst^T
//      +---------+   +--+--+---+    +--+--+---+        +-------------+  +--+--+---+   +--+--+---+
//      | 8 keys  | x |l0|l1|...| -> |l0|l1|...|        | 8 columns   |x |l0|l1|...| ->|l0|l1|...|
//      +---------+   +--+--+---+    +--+--+---+        +-------------+  +--+--+---+   +--+--+---+
//
// The work-group shares its queries and each block of keys and values in local memory, where every
// fragment is one block read.
//
// PARTS        sub-groups with the same LANES rows. Each works out their scores.
// OWN_COLUMNS  the columns of dst that each of them sums

#include "_codegen/include/attention/combine.h"
#include "_codegen/include/attention/paging.h"
#include "gpu/intel/xmx.h"

#define HEAD_STEPS CEIL_DIV(HEAD_SIZE, 16)
#define KEY_FRAGMENTS (TILE_KEYS / 8)
#define OWN_FRAGMENTS (OWN_COLUMNS / 8)

typedef struct {
    uint queries[TILE_ROWS / LANES][HEAD_STEPS][8][LANES];
    uint4 keys[HEAD_STEPS][TILE_KEYS][2];
    uint values[TILE_KEYS / 16][PARTS * OWN_COLUMNS][8];  // a word has two keys
} Shared;

#define read_a(pointer) read_local_block(A_BITS, pointer)

// Columns j to j + 7 as operands, with zeros from `size` on.
#define OPERANDS(t, size, b, i, j)                                                      \
    (t##_IS_PLAIN && size % 8 == 0 ? ((j) < size ? PLAIN_WORDS(t, b, i, j) : (uint4)0) \
                                   : rounded_pairs(read_##t(ARGS, b, i, j)))
#define PLAIN_WORDS(t, b, i, j) PASTE(WORDS_OF_, t##_IS_PLAIN)(t##_get_words(b, i, j))
#define WORDS_OF_1(words) (words)
#define WORDS_OF_0(words) (uint4)0

// Two loads in flight hide some latency. More would take the registers of the sums.
#if IS_GPU && key_IS_PLAIN && value_IS_PLAIN
#define OVERLAPPED _Pragma("unroll 2")
#else
#define OVERLAPPED _Pragma("unroll 1")
#endif

INLINE void stage_queries(PARAMS, Tile tile, local Shared* shared) {
#pragma unroll 1
    FOR_SHARE(at, TILE_ROWS * HEAD_STEPS * 2) {
        const uint r = at % TILE_ROWS, chunk = at / TILE_ROWS;
        const Row row = row_of(tile, r);
        const uint4 words = OPERANDS(query, HEAD_SIZE, flat_head(row), row.token, 8 * chunk);
        UNROLL for (int i = 0; i < 4; i++) shared->queries[r / LANES][chunk / 2][chunk % 2 * 4 + i][r % LANES] = words[i];
    }
}

// Four neighbouring work-items read 64 bytes of one key.
INLINE void stage_keys(PARAMS, Tile tile, idx first, local Shared* shared) {
    const uint run = HEAD_STEPS % 2 ? 2 : 4;
    OVERLAPPED FOR_SHARE(at, TILE_KEYS * HEAD_STEPS * 2) {
        const uint k = at / run % TILE_KEYS, chunk = at / (run * TILE_KEYS) * run + at % run;
        const Slot slot = slot_of(ARGS, tile, first + k);
        shared->keys[chunk / 2][k][chunk % 2] = OPERANDS(key, HEAD_SIZE, flat_page(tile, slot), slot.index, 8 * chunk);
    }
}

// A work-item transposes 8 columns of two keys.
INLINE void stage_values(PARAMS, Tile tile, idx first, local Shared* shared) {
    const uint chunks = PARTS * OWN_FRAGMENTS;
    OVERLAPPED FOR_SHARE(at, TILE_KEYS / 2 * chunks) {
        const uint pair = at % 8, n = at / 8 % chunks * 8, step = at / 8 / chunks;
        uint4 words[2];
        UNROLL for (int k = 0; k < 2; k++) {
            const Slot slot = slot_of(ARGS, tile, first + 16 * step + 2 * pair + k);
            words[k] = OPERANDS(value, VALUE_SIZE, flat_page(tile, slot), slot.index, n);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            shared->values[step][n + 2 * i][pair] = (words[0][i] & 0xffff) | words[1][i] << 16;
            shared->values[step][n + 2 * i + 1][pair] = words[0][i] >> 16 | (words[1][i] & 0xffff0000);
        }
    }
}

// The scores of the 8 keys from `key` on, for a row that may not see them all.
INLINE float8 masked_scores(PARAMS, Row row, idx key, float8 dots) {
    float8 bias = 0;
#if HAS_mask
    UNROLL for (int k = 0; k < 8; k++)
        bias[k] = mask_decode(mask_get(mask_at(row.sequence, row.head, row.token, min(key + k, CAPACITY - 1))));
    if (mask_type == TYPE_u8) bias = bias != 0 ? (float8)0 : (float8)-INFINITY;
#endif
    const int8 keys = key + (int8)(0, 1, 2, 3, 4, 5, 6, 7);
    bias = keys < row.keys.first || keys >= row.keys.end ? (float8)-INFINITY : bias;
    return with_bias(score_of(dots), bias);
}

// Adds the staged keys, which start at `first`, to a lane's row.
INLINE void attend(
        PARAMS, Tile tile, Row row, idx first, local const Shared* shared, int strip, int part, Softmax* softmax,
        float8* sums) {
    float8 scores[KEY_FRAGMENTS];
    UNROLLED for (int i = 0; i < KEY_FRAGMENTS; i++) scores[i] = 0;
#pragma unroll 1
    for (int d = 0; d < HEAD_STEPS; d++) {
        const FragmentB queries = read_local_block(32, shared->queries[strip][d]);
        UNROLLED for (int i = 0; i < KEY_FRAGMENTS; i++)
            scores[i] = multiply(read_a(shared->keys[d][8 * i]), queries, scores[i]);
    }
    if (is_unmasked(tile, first))
        UNROLL for (int i = 0; i < KEY_FRAGMENTS; i++) scores[i] = score_of(scores[i]);
    else
        UNROLL for (int i = 0; i < KEY_FRAGMENTS; i++) scores[i] = masked_scores(ARGS, row, first + 8 * i, scores[i]);

    float largest = -INFINITY;
    UNROLL for (int i = 0; i < KEY_FRAGMENTS; i++) UNROLL for (int k = 0; k < 8; k++) largest = fmax(largest, scores[i][k]);
    const float factor = raise_max(softmax, largest), shift = shift_of(softmax->max);
    if (sub_group_any(factor != 1))
        UNROLL for (int c = 0; c < OWN_FRAGMENTS; c++) sums[c] *= factor;

    UNROLL for (int step = 0; step < TILE_KEYS / 16; step++) {
        const float16 x = (float16)(scores[2 * step], scores[2 * step + 1]) - shift;
        const float16 weights = EMULATED ? exp(x) : native_exp(x);
        UNROLL for (int k = 0; k < 16; k++) softmax->sum += weights[k];
        const FragmentB rounded = (uint8)(rounded_pairs(weights.lo), rounded_pairs(weights.hi));
        UNROLL for (int c = 0; c < OWN_FRAGMENTS; c++)
            sums[c] = multiply(read_a(shared->values[step][part * OWN_COLUMNS + 8 * c]), rounded, sums[c]);
    }
}

SUBGROUP_KERNEL __attribute__((reqd_work_group_size(THREADS, 1, 1))) void attention(PARAMS) {
    local Shared shared __attribute__((aligned(64)));
    const Tile tile = tile_of_group(ARGS, get_group_id(0));
    if (!has_work(tile)) return;
    const int strip = (uint)SUBGROUP_ID / PARTS, part = (uint)SUBGROUP_ID % PARTS, r = strip * LANES + LANE;
    const Row row = row_of(tile, r);
    stage_queries(ARGS, tile, &shared);

    Softmax softmax = EMPTY_SOFTMAX;
    float8 sums[OWN_FRAGMENTS];
    UNROLL for (int c = 0; c < OWN_FRAGMENTS; c++) sums[c] = 0;
#pragma unroll 1
    for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS) {
        stage_keys(ARGS, tile, first, &shared);
        stage_values(ARGS, tile, first, &shared);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (sub_group_any(r < tile.rows && first < row.keys.end && first + TILE_KEYS > row.keys.first))
            attend(ARGS, tile, row, first, &shared, strip, part, &softmax, sums);
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // Not unrolled, so that there is one copy of the epilogue; and no register is indexed.
#pragma unroll 1
    for (int pass = 0; pass < OWN_FRAGMENTS; pass++) {
        float8 values = sums[0];
        UNROLL for (int c = 1; c < OWN_FRAGMENTS; c++) if (c == pass) values = sums[c];
        store_split(ARGS, tile, r, part * OWN_COLUMNS + 8 * pass, (Partial){values, softmax});
    }
}
