// dst = src / sqrt(mean(src^2) + EPSILON) * weights, over each row. rows.h has the tiling.

#include "gpu/generic/rows/rows.h"

#ifndef HAS_weights
#define weights_load(b, m, n) ((real)1)
#define weights_load8(b, m, n) ((real8)1)
#endif

#ifdef LANES
CHUNK_READER(read_weights, weights_load)

INLINE void process_row(PARAMS, Row row) {
    real8 kept[KEPT ? KEPT : 1], squares = 0;
    FOR_OWN_CHUNKS(c, n) {
        real8 x = kept[KEPT ? c : 0] = read_chunk(ARGS, row, n);
        if (N % 8 != 0 && n + 8 > N) x = FIRST_LANES(N - n) ? x : (real8)0;
        squares += x * x;
    }
    const real factor = 1 / sqrt(row_sum(row, squares) / N + EPSILON);
    if (!row.exists) return;
    FOR_OWN_CHUNKS(c, n) {
        const real8 x = KEPT ? kept[c] : read_chunk(ARGS, row, n);
        store_result_upto8(ARGS, x * factor * read_weights(ARGS, row, n), row.b, row.m, n);
    }
}
#else
INLINE void process_row(PARAMS, idx b, idx m) {
    real squares = 0;
    for (idx n = 0; n < N; n++) squares += src_value(b, m, n) * src_value(b, m, n);
    const real factor = 1 / sqrt(squares / N + EPSILON);
    for (idx n = 0; n < N; n++)
        store_result(src_value(b, m, n) * factor * weights_load(b, m, n), b, m, n);
}
#endif
