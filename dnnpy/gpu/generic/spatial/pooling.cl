// dst = the maximum or the mean of a window's taps. Along axis W, tap k of output o reads
// o * SW - PW + k * DW, for k below KW. spatial.h has the tiling.

#include "gpu/generic/spatial/spatial.h"

#if IS_MAX
#define IDENTITY LOWEST
#define COMBINE(total, x) (x > total ? x : total)  // It passes over NaN.
#else
#define IDENTITY ((real)0)
#define COMBINE(total, x) (total + x)
#endif

#if defined(SPAN) && KD * KH * KW <= 32
#define TAP_LOOP _Pragma("unroll") for
#else
#define TAP_LOOP _Pragma("unroll 1") for
#endif
#define FOR_TAPS(A, a) \
    TAP_LOOP(idx k##a = 0, a = out.a * S##A - P##A; k##a < K##A; k##a++, a += D##A)
#define IS_INSIDE(A, a) ((uidx)(a) < (uidx)I##A)
#define NEAREST(A, a) min(max(a, (idx)0), (idx)I##A - 1)

INLINE real taps_inside(idx first, idx taps, idx apart, idx extent) {
    const idx before = first < 0 ? CEIL_DIV(-first, apart) : 0;
    return max(min(taps, CEIL_DIV(extent - first, apart)) - before, (idx)0);
}
#define TAPS(A, o) (COUNTS_PADDING ? (real)K##A : taps_inside((o) * S##A - P##A, K##A, D##A, I##A))
#define DIVISOR(w) (TAPS(D, out.d) * TAPS(H, out.h) * TAPS(W, w))

INLINE real element_at(PARAMS, Point out) {
    real total = IDENTITY;
    FOR_TAPS(D, d) FOR_TAPS(H, h) FOR_TAPS(W, w) {
        if (!(IS_INSIDE(D, d) && IS_INSIDE(H, h) && IS_INSIDE(W, w))) continue;
        const Point in = {out.n, out.c, d, h, w};
        const real x = READ(, in);
        total = COMBINE(total, x);
    }
    return IS_MAX ? total : total / DIVISOR(out.w);
}

#if defined(SPAN) && BY_CHANNELS
// A tap in the padding reads a neighbour and drops it, so that no load waits behind a branch.
INLINE real8 chunk_at(PARAMS, Point out) {
    real8 total = IDENTITY;
    FOR_TAPS(D, d) FOR_TAPS(H, h) FOR_TAPS(W, w) {
        const Point in = {out.n, out.c, NEAREST(D, d), NEAREST(H, h), NEAREST(W, w)};
        const real8 x = READ(8, in), next = COMBINE(total, x);
        total = IS_INSIDE(D, d) && IS_INSIDE(H, h) && IS_INSIDE(W, w) ? next : total;
    }
    return IS_MAX ? total : total / DIVISOR(out.w);
}

#elif defined(SPAN) && 7 * SW + (KW - 1) * DW < 48
// The windows of 8 outputs lie in a few chunks of each row. It combines those down the rows, and
// then picks each output's taps from them.
#define SLACK (-PW & 7)
#define STRIP_CHUNKS ((SLACK + 7 * SW + (KW - 1) * DW) / 8 + 1)
#define FOR_STRIP(s) _Pragma("unroll") for (int s = 0; s < STRIP_CHUNKS; s++)

INLINE real8 padded_chunk(PARAMS, Point in) {
    if (0 <= in.w && in.w + 8 <= IW) return READ(8, in);
    real8 x = IDENTITY;
    if (IW % 8 == 0 || in.w < 0) return x;
#pragma unroll 1
    for (idx w = IW - 1; w >= in.w; w--) {
        x = x.s70123456;
        x.s0 = src_load(in, 0, w);
    }
    return x;
}

INLINE real8 chunk_at(PARAMS, Point out) {
    real8 strip[STRIP_CHUNKS];
    FOR_STRIP(s) strip[s] = IDENTITY;
    FOR_TAPS(D, d) FOR_TAPS(H, h) {
        if (!(IS_INSIDE(D, d) && IS_INSIDE(H, h))) continue;
        FOR_STRIP(s) {
            const Point in = {out.n, out.c, d, h, out.w * SW - PW - SLACK + s * 8};
            const real8 x = padded_chunk(ARGS, in);
            strip[s] = COMBINE(strip[s], x);
        }
    }
    real columns[STRIP_CHUNKS * 8];
#pragma unroll
    for (int i = 0; i < STRIP_CHUNKS * 8; i++) {
        columns[i] = strip[i / 8].s0;
        strip[i / 8] = strip[i / 8].s12345670;
    }
    real8 total = IDENTITY;
#define TAP(lane) columns[SLACK + lane * SW + k * DW]
#pragma unroll
    for (int k = 0; k < KW; k++) {
        const real8 x = (real8)(TAP(0), TAP(1), TAP(2), TAP(3), TAP(4), TAP(5), TAP(6), TAP(7));
        total = COMBINE(total, x);
    }
    const int8 lanes = (int8)(0, 1, 2, 3, 4, 5, 6, 7);
#define LANE_DIVISOR(lane) DIVISOR(out.w + lane)
    return IS_MAX ? total : total / EACH_LANE(real8, LANE_DIVISOR, lanes);
}

#elif defined(SPAN)
INLINE real8 chunk_at(PARAMS, Point out) {
    real8 x = 0;
#pragma unroll
    for (int lane = 0; lane < 8; lane++, out.w++) {
        x.s0 = element_at(ARGS, out);
        x = x.s12345670;
    }
    return x;
}
#endif
