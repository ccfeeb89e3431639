// blocked.cl's two products on the gemm's bf16 instructions. Queries and keys are paired along the
// head, and values and the softmax's weights along the keys. Only those weights are rounded.

#define HEIGHT (AMX ? 32 : 8)
#define STEP_WORDS (AMX ? 16 : 1)
#include "cpu/gemm/dot_products.h"

#define PADDED_HEAD (CEIL_DIV(HEAD_SIZE, 32) * 32)
#define KEY_PITCH (PADDED_HEAD / 32 | 1)
#define whole_steps(count) (CEIL_DIV(count, 2 * STEP_WORDS) * STEP_WORDS)

typedef ints Queries[PADDED_HEAD / 2][2];
typedef struct {
    union { short16 halves[2 * KEY_PITCH]; ints words[KEY_PITCH]; } keys[TILE_KEYS];
    ints values[CEIL_DIV(VALUE_SIZE, 32) * 32][TILE_KEYS / 32];
} Block;

INLINE void keep_queries(Queries queries, int d, int v, const floats square[LANES]) {
    UNROLLED for (int l = 0; l < LANES; l += 2) queries[(d + l) / 2][v] = paired(square[l], square[l + 1], true);
}

INLINE void load_block(PARAMS, Block* block, Tile tile, idx first) {
    ROLLED for (int part = 0; part < TILE_KEYS / 32 && 32 * part < tile.keys.end - first; part++) {
        Slot slots[32];
        ROLLED for (int k = 0; k < 32; k++) {
            const Slot slot = slots[k] = slot_with_prefetch(ARGS, tile, first + 32 * part + k, 8);
            for (int d = 0; d < PADDED_HEAD; d += LANES)
                block->keys[32 * part + k].halves[d / LANES] =
                    narrowed_bf16(key_vector(ARGS, flat_page(tile, slot), slot.index, d), true);
        }
        ROLLED for (int d = 0; d < CEIL_DIV(VALUE_SIZE, 32) * 32; d += LANES) {
#define VALUE(k) value_vector(ARGS, flat_page(tile, slots[k]), slots[k].index, d)
            floats square[LANES];
            ROLLED for (int l = 0; l < LANES; l++) square[l] = bits_as(floats, paired(VALUE(2 * l), VALUE(2 * l + 1), true));
            transpose(square);
            UNROLLED for (int l = 0; l < LANES; l++) block->values[d + l][part] = bits_as(ints, square[l]);
        }
    }
}

// In place, with zeros up to a whole step.
INLINE void pack_weights(Vector (*weights)[2], int count) {
    ROLLED for (int k = count; k < 2 * whole_steps(count); k++) weights[k][0].all = weights[k][1].all = 0;
    ROLLED for (int word = 0; word < whole_steps(count); word++)
        UNROLLED for (int v = 0; v < 2; v++)
            weights[word][v].all =
                bits_as(floats, paired(weights[2 * word][v].all, weights[2 * word + 1][v].all, false));
}

#if !AMX
INLINE void multiply_tiles(floats dots[HEIGHT][2], const int* a, const long pitch, const ints (*b)[2], long words) {
    EACH_DOT dots[i][v] = 0;
    _Pragma("unroll 2") for (long word = 0; word < words; word++)
        EACH_DOT dots[i][v] = add_dot(dots[i][v], (ints)a[i * pitch / 4 + word], b[word][v]);
}
#endif

#define multiply_keys(dots, block, k, queries) \
    multiply_tiles(dots, (const int*)((block)->keys + (k)), sizeof((block)->keys[0]), queries, whole_steps(HEAD_SIZE))
#define multiply_values(dots, block, d, weights, count) \
    multiply_tiles(dots, (const int*)(block)->values[d], 2 * TILE_KEYS, (const ints(*)[2])(weights), whole_steps(count))
