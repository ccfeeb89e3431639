// Along each axis, output o lies at (o + 1/2) * I / O - 1/2 in src. It takes the nearest element,
// or with IS_LINEAR blends the two beside it. spatial.h has the tiling.

#include "gpu/generic/spatial/spatial.h"

typedef struct {
    idx low, high;
    real share;  // high's
} Pair;

// In integers, so that no position drifts on a long axis.
INLINE Pair pair_of(idx o, idx from, idx to) {
    if (from == to) return (Pair){o, o, 0};
    const position twice = 2 * (position)to, middle = (2 * (position)o + 1) * from;
    if (!IS_LINEAR) return (Pair){middle / twice, middle / twice, 0};
    const position at = max(middle, (position)to) - to, low = at / twice;
    if (low + 1 >= from) return (Pair){low, low, 0};
    return (Pair){low, low + 1, (at - low * twice) * (1 / (real)twice)};
}

// A neighbour with no share is dropped, so that its infinity does not turn into NaN.
#define BLEND(name, T, inner, A, a)                                 \
    INLINE T name(PARAMS, Point at) {                               \
        const Pair pair = pair_of(at.a, I##A, O##A);                \
        at.a = pair.low;                                            \
        const T low = inner(ARGS, at);                              \
        if (!IS_LINEAR || I##A == O##A) return low;                 \
        at.a = pair.high;                                           \
        const T blend = low * (1 - pair.share) + inner(ARGS, at) * pair.share; \
        return pair.share == 0 ? low : blend;                       \
    }

INLINE real read1(PARAMS, Point at) { return READ(, at); }
BLEND(along_w, real, read1, W, w)
BLEND(along_h, real, along_w, H, h)
BLEND(element_at, real, along_h, D, d)

#ifdef SPAN
#if BY_CHANNELS
INLINE real8 read8(PARAMS, Point at) { return READ(8, at); }
BLEND(along_w8, real8, read8, W, w)

#elif CHUNK_SOURCES
// Each chunk covers CHUNK_SOURCES whole elements of src, so all have the same taps and shares.
// Positions are in sixteenths, and count from the element before the chunk's first.
INLINE real8 along_w8(PARAMS, Point at) {
    const idx before = (uidx)at.w / 8 * CHUNK_SOURCES - 1;
    const int8 places = (int8)(1, 3, 5, 7, 9, 11, 13, 15) * CHUNK_SOURCES + (IS_LINEAR ? 8 : 16);
#define TAP(place) src_load(at, 0, min(max(before + (place) / 16, (idx)0), (idx)IW - 1))
    const real8 low = EACH_LANE(real8, TAP, places);
    if (!IS_LINEAR) return low;
    const real8 shares = convert_real8(places & 15) * REAL(0.0625);
    const real8 blend = low * (1 - shares) + EACH_LANE(real8, TAP, places + 16) * shares;
    return shares == (real8)0 ? low : blend;
}

#else
INLINE real8 along_w8(PARAMS, Point at) {
#define LANE(lane) along_w(ARGS, (Point){at.n, at.c, at.d, at.h, at.w + lane})
    return EACH_LANE(real8, LANE, (int8)(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif
BLEND(along_h8, real8, along_w8, H, h)
BLEND(chunk_at, real8, along_h8, D, d)
#endif
