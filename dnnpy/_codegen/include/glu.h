// How kernels finish under a Glu. N and n count the columns of the product and of bias: a gate at each
// even n, and beside it the value that it multiplies. The pair gives column n / 2 of dst, which then
// goes through the rest of the epilogue.

#ifndef HAS_bias
// Adding -0 changes no value.
#define bias_load(b, m, n) REAL(-0.0)
#define bias_load8(b, m, n) REAL(-0.0)
#endif

INLINE dst_t gated_result(PARAMS, real gate, real up, idx b, idx m, idx n) {
    typedef real T;
    gate += bias_load(b, m, n), up += bias_load(b, m, n + 1);
    return result(GLU(gate, up), b, m, n / 2);
}

// For n a multiple of 8, and n + 8 <= N. The upper lanes repeat the lower, and a GPU's compiler drops them.
INLINE dst_t4 gated_result4(PARAMS, real8 x, idx b, idx m, idx n) {
    typedef real8 T;
    x += bias_load8(b, m, n);
    T gate = x.s02460246, up = x.s13571357;
    const T y = GLU(gate, up);
    n = (uidx)n / 2;
    x.s0 = epilogue(ARGS, y.s0, b, m, n);
    x.s1 = epilogue(ARGS, y.s1, b, m, n + 1);
    x.s2 = epilogue(ARGS, y.s2, b, m, n + 2);
    x.s3 = epilogue(ARGS, y.s3, b, m, n + 3);
    return dst_encode8(x.s01230123).lo;
}

INLINE void put_gated4(PARAMS, dst_t4 raw, idx b, idx m, idx n) {
    n = (uidx)n / 2;
#if ALIGNED_RUNS_OF_4
    *(global dst_t4*)(dst_ptr + dst_offset(b, m, n)) = raw;
#else
    dst_put(dst_offset(b, m, n), raw.s0);
    dst_put(dst_offset(b, m, n + 1), raw.s1);
    dst_put(dst_offset(b, m, n + 2), raw.s2);
    dst_put(dst_offset(b, m, n + 3), raw.s3);
#endif
}

// For n a multiple of 16: columns n..n+7 and n+8..n+15, as far as they exist.
INLINE void store_gated_upto16(PARAMS, real8 low, real8 high, idx b, idx m, idx n) {
    typedef real8 T;
    if (N % 16 == 0 || n + 16 <= N) {
        low += bias_load8(b, m, n), high += bias_load8(b, m, n + 8);
        T gate = (T)(low.even, high.even), up = (T)(low.odd, high.odd);
        store_result8(GLU(gate, up), b, m, (idx)((uidx)n / 2));
        return;
    }
#pragma unroll 1
    for (; n < N; n += 2, low = (T)(low.s2345, low.s67, high.s01), high = high.s23456701)
        dst_put(dst_offset(b, m, n / 2), gated_result(ARGS, low.s0, low.s1, b, m, n));
}
