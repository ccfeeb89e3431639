// Each token's weighted sum of its CHOICES rows of src. A position outside src adds nothing.

INLINE real8 read_chunk(PARAMS, idx row, idx n) {
    if (N % 8 == 0 || n + 8 <= N) return src_load8(0, row, n);
    real8 x = 0;
    for (int i = 0; i < 8; i++, x = x.s12345670) x.s0 = n + i < N ? src_load(0, row, n + i) : 0;
    return x;
}

INLINE void process_chunk(PARAMS, idx b, idx m, idx n) {
    real largest = -INFINITY, total = 0;
    if (SOFTMAX)
        for (idx j = 0; j < CHOICES; j++) largest = fmax(largest, weights_load(0, m, j));
    real8 sum = 0;
    for (idx j = 0; j < CHOICES; j++) {
        const real weight = SOFTMAX ? exp(weights_load(0, m, j) - largest) : weights_load(0, m, j);
        const idx row = positions_load_int(0, m, j);
        total += weight;
        if (0 <= row && row < ROWS) sum += weight * read_chunk(ARGS, row, n);
    }
    store_result_upto8(ARGS, SOFTMAX && CHOICES ? sum / total : sum, b, m, n);
}

#define COLUMNS N
#include "gpu/generic/chunks.h"

kernel void combine_experts(PARAMS) { process_own_chunks(ARGS); }
