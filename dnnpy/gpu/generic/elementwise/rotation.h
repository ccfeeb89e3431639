// Turns pairs of columns by the angles of a position. A position outside the tables gives NaN.
//
//   half-split    | x0 x1 x2 | y0 y1 y2 | rest |        x' = x cos - y sin
//   INTERLEAVED   | x0 y0 x1 y1 x2 y2   | rest |        y' = y cos + x sin
//
// The `width` pairs from `pair` on lie in two runs of `width` columns, a left and a right one.

#define left_run(pair) (INTERLEAVED ? 2 * (pair) : (pair))
#define right_run(pair, width) (left_run(pair) + (INTERLEAVED ? (width) : PAIRS))

// Declares the variables c and s.
#define READ_ANGLES(width)                     \
    real##width c = NAN, s = NAN;              \
    if (0 <= position && position < POSITIONS) \
        c = cos_load##width(0, position, pair), s = sin_load##width(0, position, pair)

INLINE void turn(PARAMS, real* left, real* right, long position, idx pair) {
    READ_ANGLES();
    const real x = *left, y = *right;
    *left = x * c - y * s, *right = y * c + x * s;
}

INLINE void turn8(PARAMS, real8* left, real8* right, long position, idx pair) {
    READ_ANGLES(8);
    const real8 l = *left, r = *right;
    const real8 x = INTERLEAVED ? (real8)(l.even, r.even) : l;
    const real8 y = INTERLEAVED ? (real8)(l.odd, r.odd) : r;
    const real8 u = x * c - y * s, v = y * c + x * s;
    *left = INTERLEAVED ? (real8)(u.lo, v.lo).s04152637 : u;
    *right = INTERLEAVED ? (real8)(u.hi, v.hi).s04152637 : v;
}
