// dst = exp(SCALE * src) / its sum over the row's visible columns. The others are 0, whatever src
// holds there. LOG gives the logarithm of that. rows.h has the tiling.
//
// With INF_AS_ZERO a row whose peak is HIDDEN is not shifted. Its sum is then 0, which no other
// row's is, unless it holds a NaN; so only a fully masked row becomes zeros.
//
// SCALE is applied after the row's peak is subtracted, so that the peak gives exactly 0, even in a
// fused multiply-add. With a negative SCALE the peak is the least value: src is not negated, since
// Intel's CPU compiler loses a negated value that lives across a barrier.

#include "gpu/generic/rows/rows.h"

#define HIDDEN (SCALE < 0 ? INFINITY : -INFINITY)
// Cheaper than fmax. It may drop a NaN or keep it, and either way the row's sum is NaN.
#define PEAK(a, b) ((SCALE < 0 ? (a) < (b) : (a) > (b)) ? (a) : (b))
#define SHIFT(peak) (INF_AS_ZERO && (peak) == HIDDEN ? 0 : (peak))
#define UNSEEN (LOG ? -INFINITY : 0)

INLINE idx visible_columns(PARAMS, idx m) {
#ifdef HAS_causal_offset
    return clamp((long)m + causal_offset_get(0) + 1, 0L, (long)N);
#else
    return N;
#endif
}

#ifdef LANES
ROW_REDUCTION(row_peak, PEAK, 1)

INLINE real8 logits(PARAMS, Row row, idx n, idx visible) {
    if (n >= visible) return HIDDEN;
    const real8 x = read_chunk(ARGS, row, n);
    return n + 8 <= visible ? x : FIRST_LANES(visible - n) ? x : (real8)HIDDEN;
}

#if NVIDIA_SM && !USES_F64
// For powers up to 1, the special-function unit's error is below an ulp of the row's sum.
INLINE float power1(float x) {
    float result;
    __asm__("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * (SCALE * M_LOG2E_F)));
    return result;
}
INLINE float8 power(float8 x) { return EACH_LANE(float8, power1, x); }
#else
#define power(x) exp((x) * SCALE)
#endif

INLINE void process_row(PARAMS, Row row) {
    const idx visible = visible_columns(ARGS, row.m);
    real8 kept[KEPT ? KEPT : 1], peak = HIDDEN, sum = 0;
    FOR_OWN_CHUNKS(c, n) {
        const real8 x = kept[KEPT ? c : 0] = logits(ARGS, row, n, visible);
        peak = PEAK(peak, x);
    }
    const real highest = row_peak(row, peak), shift = SHIFT(highest);
    FOR_OWN_CHUNKS(c, n) {
        if (n >= visible) continue;
        const real8 term = power((KEPT ? kept[c] : logits(ARGS, row, n, visible)) - shift);
        if (!LOG) kept[KEPT ? c : 0] = term;
        sum += term;
    }
    const real total = row_sum(row, sum), normalizer = LOG ? log(total) : 1 / total;
    if (!row.exists) return;
    FOR_OWN_CHUNKS(c, n) {
        real8 x = UNSEEN;
        if (n < visible) {
            x = KEPT ? kept[c] : logits(ARGS, row, n, visible);
            x = LOG ? (x - shift) * SCALE - normalizer : (KEPT ? x : power(x - shift)) * normalizer;
        }
        if (n + 8 > visible) x = FIRST_LANES(visible - n) ? x : (real8)UNSEEN;
        if (INF_AS_ZERO && total == 0) x = 0;
        store_result_upto8(ARGS, x, row.b, row.m, n);
    }
}
#else
INLINE void process_row(PARAMS, idx b, idx m) {
    const idx visible = visible_columns(ARGS, m);
    real shift = HIDDEN, sum = 0;
    for (idx n = 0; n < visible; n++) shift = PEAK(shift, src_value(b, m, n));
    shift = SHIFT(shift);
#define EXPONENT ((src_value(b, m, n) - shift) * SCALE)
    for (idx n = 0; n < visible; n++) sum += exp(EXPONENT);
    for (idx n = 0; n < N; n++) {
        const real x = n >= visible ? UNSEEN : LOG ? EXPONENT - log(sum) : exp(EXPONENT) / sum;
        store_result(INF_AS_ZERO && sum == 0 ? 0 : x, b, m, n);
    }
}
#endif
