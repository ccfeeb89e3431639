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
#define RESAMPLER(name, width)                                                   \
    INLINE real##width read##width(PARAMS, Point at) { return READ(width, at); } \
    BLEND(along_w##width, real##width, read##width, W, w)                        \
    BLEND(along_h##width, real##width, along_w##width, H, h)                     \
    BLEND(name, real##width, along_h##width, D, d)

RESAMPLER(element_at, )

#if defined(SPAN) && BY_CHANNELS
RESAMPLER(chunk_at, 8)
#elif defined(SPAN)
INLINE real8 chunk_at(PARAMS, Point out) { return chunk_by_elements(ARGS, out); }
#endif
