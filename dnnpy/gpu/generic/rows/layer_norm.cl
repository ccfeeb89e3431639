// dst = (src - mean) / sqrt(variance + EPSILON) * weights, over each row. The epilogue adds the
// bias. rows.h has the tiling.

#include "gpu/generic/origin.h"
#include "gpu/generic/rows/rows.h"

#ifndef HAS_weights
#define weights_load(b, m, n) ((real)1)
#define weights_load8(b, m, n) ((real8)1)
#endif

INLINE real origin_of(PARAMS, idx b, idx m) {
#ifdef HAS_mean
    return mean_load(b, m, 0);
#else
    return median(src_value(b, m, SAMPLE(N, 0)), src_value(b, m, SAMPLE(N, 1)),
                  src_value(b, m, SAMPLE(N, 2)));
#endif
}

#ifdef LANES
CHUNK_READER(read_weights, weights_load)
ROW_REDUCTION(second_row_sum, PLUS, 1)

#define SHIFTED(c, n) (KEPT ? kept[c] : read_chunk(ARGS, row, n) - origin)
#define INSIDE(x, n) (N % 8 == 0 || n + 8 <= N ? x : FIRST_LANES(N - n) ? x : (real8)0)

INLINE void process_row(PARAMS, Row row) {
    const real origin = origin_of(ARGS, row.b, row.m);
    real8 kept[KEPT ? KEPT : 1], sums = 0;
    FOR_OWN_CHUNKS(c, n) {
        const real8 x = kept[KEPT ? c : 0] = read_chunk(ARGS, row, n) - origin;
        sums += INSIDE(x, n);
    }
#ifdef HAS_mean
    const real mean = 0, variance = variance_load(row.b, row.m, 0);
#else
    const real mean = row_sum(row, sums) / N;
    real8 squares = 0;
    FOR_OWN_CHUNKS(c, n) {
        const real8 x = SHIFTED(c, n) - mean, centred = INSIDE(x, n);
        squares += centred * centred;
    }
    const real variance = second_row_sum(row, squares) / N;
#endif
    const real factor = 1 / sqrt(variance + EPSILON);
    if (!row.exists) return;
    FOR_OWN_CHUNKS(c, n) {
        const real8 x = (SHIFTED(c, n) - mean) * factor * read_weights(ARGS, row, n);
        store_result_upto8(ARGS, x, row.b, row.m, n);
    }
}
#else
INLINE void process_row(PARAMS, idx b, idx m) {
    const real origin = origin_of(ARGS, b, m);
    real mean = 0, variance = 0;
#ifdef HAS_mean
    variance = variance_load(b, m, 0);
#else
    for (idx n = 0; n < N; n++) mean += src_value(b, m, n) - origin;
    mean /= N;
    for (idx n = 0; n < N; n++) {
        const real centred = src_value(b, m, n) - origin - mean;
        variance += centred * centred;
    }
    variance /= N;
#endif
    const real factor = 1 / sqrt(variance + EPSILON);
    for (idx n = 0; n < N; n++)
        store_result((src_value(b, m, n) - origin - mean) * factor * weights_load(b, m, n), b, m, n);
}
#endif
