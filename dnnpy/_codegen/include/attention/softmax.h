// The online softmax. Beside its weighted sum of values, a row keeps its largest score so far and
// the sum of exp(score - largest). Both sums shrink whenever the largest grows.

#include "_codegen/include/attention/mask.h"

typedef struct { real max, sum; } Softmax;
#define EMPTY_SOFTMAX ((Softmax){-INFINITY, 0})

// What is taken from the scores. While a row has seen no key, -inf less -inf would be NaN.
#define shift_of(max) ((max) == -INFINITY ? 0 : (max))

#if NVIDIA_SM && !USES_F64
INLINE float fast_exp2(float x) {
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
#define fast_exp(x) fast_exp2((x) * M_LOG2E_F)
#else
#define fast_exp2 exp2
#define fast_exp exp
#endif

// Makes room for scores up to `max`. Returns the factor by which the weighted sum must shrink.
INLINE real raise_max(Softmax* softmax, real max) {
    max = fmax(softmax->max, max);
    const real factor = fast_exp(softmax->max - shift_of(max));
    softmax->max = max;
    softmax->sum *= factor;
    return factor;
}
#define weight_of(softmax, score) fast_exp((score) - shift_of((softmax).max))

// Eight columns of a row, over some of its keys.
typedef struct { real8 values; Softmax softmax; } Partial;
#define EMPTY_PARTIAL ((Partial){(real8)0, {-INFINITY, 0}})

INLINE Partial merged(Partial a, Partial b) {
    a.values *= raise_max(&a.softmax, b.softmax.max);
    const real weight = weight_of(a.softmax, b.softmax.max);
    a.values += weight * b.values;
    a.softmax.sum += weight * b.softmax.sum;
    return a;
}

// For a partial over all of the row's keys.
INLINE void store_row(PARAMS, Row row, idx n, Partial whole) {
#if HAS_sinks
    const real sink = sinks_decode(sinks_get(sinks_at(0, row.head, 0, 0)));
    whole = merged(whole, (Partial){(real8)0, {sink, 1}});
#endif
    const real sum = whole.softmax.sum;
    store_result_upto8(ARGS, sum == 0 ? (real8)0 : whole.values * (1 / sum), flat_head(row), row.token, n);
#if HAS_lse
    if (n == 0) lse_put(lse_at(row.batch, row.head, row.token, 0), lse_encode(whole.softmax.max + log(sum)));
#endif
}
