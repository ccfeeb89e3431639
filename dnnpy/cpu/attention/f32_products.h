// blocked.cl's two products in f32, for any types. Keys and values are used an element at a time.

#define HEIGHT (LANES / 2)
#define PADDED_HEAD (KEY_VECTORS * LANES)
// One more vector keeps a column from falling into a few sets of the cache.
#define KEY_PITCH (KEY_VECTORS | 1)
#define VALUE_PITCH (VALUE_VECTORS | 1)

typedef Vector Queries[PADDED_HEAD][2];
typedef struct { floats keys[TILE_KEYS][KEY_PITCH], values[TILE_KEYS][VALUE_PITCH]; } Block;

INLINE void keep_queries(Queries queries, int d, int v, const floats square[LANES]) {
    UNROLLED for (int l = 0; l < LANES; l++) queries[d + l][v].all = square[l];
}

INLINE void load_block(PARAMS, Block* block, Tile tile, idx first) {
    ROLLED for (int k = 0; k < TILE_KEYS && k < tile.keys.end - first + HEIGHT; k++) {
        const Slot slot = slot_with_prefetch(ARGS, tile, first + k, 8);
        for (int c = 0; c < KEY_VECTORS; c++)
            block->keys[k][c] = key_vector(ARGS, flat_page(tile, slot), slot.index, c * LANES);
        for (int c = 0; c < VALUE_VECTORS; c++)
            block->values[k][c] = value_vector(ARGS, flat_page(tile, slot), slot.index, c * LANES);
    }
}

// dots[i] = the sum over k of a[i * row_step + k * step] * b[k]
INLINE void multiply(floats dots[HEIGHT][2], const float* a, const int row_step, const int step,
                     const Vector (*b)[2], const int depth) {
    EACH_DOT dots[i][v] = 0;
    _Pragma("unroll 2") for (int k = 0; k < depth; k++, a += step)
        EACH_DOT dots[i][v] += a[i * row_step] * b[k][v].all;
}

#define pack_weights(weights, count)
#define multiply_keys(dots, block, k, queries) \
    multiply(dots, (const float*)(block)->keys[k], KEY_PITCH * LANES, 1, queries, HEAD_SIZE)
#define multiply_values(dots, block, d, weights, count) \
    multiply(dots, (const float*)(block)->values + (d), 1, VALUE_PITCH * LANES, weights, count)
