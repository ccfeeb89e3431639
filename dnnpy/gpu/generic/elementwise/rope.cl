// Turns PAIRS pairs of each row by the angles of its token's position, and copies the other columns.
//
//   half-split    | x0 x1 x2 | y0 y1 y2 | rest |        x' = x cos - y sin
//   INTERLEAVED   | x0 y0 x1 y1 x2 y2   | rest |        y' = y cos + x sin
//
// A row has COLUMNS tasks: first the pairs, then the rest. One work-item reads and writes both
// halves of a pair, so dst may be src. A position outside the tables, which only one read from
// device memory can be, gives NaN.

#include "_codegen/include/dequantize.h"

#define COLUMNS (N - PAIRS)

// Declares the variables c and s.
#define READ_ANGLES(width, pair)                                      \
    const long position = (long)position_get(0) + TOKEN(b, m);        \
    real##width c = NAN, s = NAN;                                     \
    if (0 <= position && position < POSITIONS)                        \
        c = cos_load##width(0, position, pair), s = sin_load##width(0, position, pair)

#ifdef SPAN
INLINE void process_chunk(PARAMS, idx b, idx m, idx task) {
    if (task >= PAIRS) {
        idx n = task + PAIRS;
        if (N % 8 == 0 || n + 8 <= N)
            store_result8(src_value8(b, m, n), b, m, n);
        else
            for (; n < N; n++) store_result(src_value(b, m, n), b, m, n);
        return;
    }
    const idx left = INTERLEAVED ? 2 * task : task, right = left + (INTERLEAVED ? 8 : PAIRS);
    const real8 l = src_value8(b, m, left), r = src_value8(b, m, right);
    READ_ANGLES(8, task);  // After src, whose loads from memory then overlap the tables'.
    const real8 x = INTERLEAVED ? (real8)(l.even, r.even) : l;
    const real8 y = INTERLEAVED ? (real8)(l.odd, r.odd) : r;
    const real8 u = x * c - y * s, v = y * c + x * s;
    store_result8(INTERLEAVED ? (real8)(u.lo, v.lo).s04152637 : u, b, m, left);
    store_result8(INTERLEAVED ? (real8)(u.hi, v.hi).s04152637 : v, b, m, right);
}

#include "gpu/generic/chunks.h"

kernel void rope_vector(PARAMS) { process_own_chunks(ARGS); }
#else
kernel void rope_ref(PARAMS) {
    const long item = get_global_id(0);
    if (item >= (long)BATCH * M * COLUMNS) return;
    const idx task = item % COLUMNS, m = item / COLUMNS % M, b = item / COLUMNS / M;
    if (task >= PAIRS) {
        store_result(src_value(b, m, task + PAIRS), b, m, task + PAIRS);
        return;
    }
    READ_ANGLES(, task);
    const idx left = INTERLEAVED ? 2 * task : task, right = left + (INTERLEAVED ? 1 : PAIRS);
    const real x = src_value(b, m, left), y = src_value(b, m, right);
    store_result(x * c - y * s, b, m, left);
    store_result(y * c + x * s, b, m, right);
}
#endif
