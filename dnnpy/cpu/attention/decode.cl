// Attention for few rows on a CPU. A head runs along the lanes, and each key and value goes from
// memory straight to registers, once for all the tile's rows. For each TILE_KEYS = LANES keys:
//
//   key 0  | q0 k0 + q4 k4 | q1 k1 + q5 k5 | ... |
//   key 1  | q0 k0 + q4 k4 | q1 k1 + q5 k5 | ... |   sums of lanes   | score 0 | score 1 | ... |
//   ...                                              ------------>

#include "cpu/attention/vectors.h"

#define VALUE_STEP (VALUE_VECTORS % 4 == 0 && TILE_ROWS * 4 <= LANES ? 4 : VALUE_VECTORS % 2 == 0 && TILE_ROWS * 2 <= LANES ? 2 : 1)

CPU_KERNEL void attention(PARAMS) {
    const Tile tile = tile_of_group(ARGS, get_group_id(0));
    if (!has_work(tile)) return;
    floats queries[TILE_ROWS][KEY_VECTORS];
    union { floats vectors[VALUE_VECTORS]; float8 chunks[VALUE_CHUNKS]; } sums[TILE_ROWS];
    Vector weight_sums[TILE_ROWS];
    float maxima[TILE_ROWS];
    ROLLED for (int r = 0; r < TILE_ROWS; r++) {
        const Row row = row_of(tile, r);
        for (int c = 0; c < KEY_VECTORS; c++) queries[r][c] = query_vector(ARGS, flat_head(row), row.token, c * LANES);
        for (int c = 0; c < VALUE_VECTORS; c++) sums[r].vectors[c] = 0;
        maxima[r] = -INFINITY, weight_sums[r].all = 0;
    }

    for (idx first = tile.keys.first; first < tile.keys.end; first += TILE_KEYS) {
        Slot slots[TILE_KEYS];
        floats products[TILE_ROWS][TILE_KEYS];
        ROLLED for (int k = 0; k < TILE_KEYS; k++) {
            const Slot slot = slots[k] = slot_with_prefetch(ARGS, tile, first + k, TILE_KEYS);
            floats dots[TILE_ROWS];
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) dots[r] = 0;
            for (int c = 0; c < KEY_VECTORS; c++) {
                const floats key = key_vector(ARGS, flat_page(tile, slot), slot.index, c * LANES);
                UNROLLED for (int r = 0; r < TILE_ROWS; r++) dots[r] += queries[r][c] * key;
            }
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) products[r][k] = dots[r];
        }

        Vector weights[TILE_ROWS];
        ROLLED for (int r = 0; r < TILE_ROWS; r++) {
            Vector scores = {score_of(sums_of_lanes(products[r]))};
            if (!is_unmasked(tile, first)) {
                const Row row = row_of(tile, r);
                Vector biases;
                ROLLED for (int k = 0; k < TILE_KEYS; k++) biases.lanes[k] = bias_of(ARGS, row, first + k);
                scores.all = with_bias(scores.all, biases.all);
            }
            float largest = maxima[r];
            UNROLLED for (int k = 0; k < TILE_KEYS; k++) largest = LARGER(scores.all[k], largest);
            if (largest > maxima[r]) {
                const floats factor = vector_exp((floats)(maxima[r] - largest));
                for (int c = 0; c < VALUE_VECTORS; c++) sums[r].vectors[c] *= factor;
                weight_sums[r].all *= factor, maxima[r] = largest;
            }
            weight_sums[r].all += weights[r].all = vector_exp(scores.all - shift_of(largest));
        }

        ROLLED for (int c = 0; c < VALUE_VECTORS; c += VALUE_STEP) {
            floats part[TILE_ROWS][VALUE_STEP];
            UNROLLED for (int r = 0; r < TILE_ROWS; r++)
                UNROLLED for (int i = 0; i < VALUE_STEP; i++) part[r][i] = sums[r].vectors[c + i];
            ROLLED for (int k = 0; k < TILE_KEYS; k++)
                UNROLLED for (int i = 0; i < VALUE_STEP; i++) {
                    const floats value = value_vector(ARGS, flat_page(tile, slots[k]), slots[k].index, (c + i) * LANES);
                    UNROLLED for (int r = 0; r < TILE_ROWS; r++) part[r][i] += weights[r].lanes[k] * value;
                }
            UNROLLED for (int r = 0; r < TILE_ROWS; r++)
                UNROLLED for (int i = 0; i < VALUE_STEP; i++) sums[r].vectors[c + i] = part[r][i];
        }
    }

    ROLLED for (int r = 0; r < tile.rows; r++) {
        Softmax softmax = {maxima[r], 0};
        for (int k = 0; k < TILE_KEYS; k++) softmax.sum += weight_sums[r].lanes[k];
        ROLLED for (int c = 0; c < VALUE_CHUNKS; c++)
            store_split(ARGS, tile, r, c * 8, (Partial){sums[r].chunks[c], softmax});
    }
    end_split(ARGS, tile);
}
