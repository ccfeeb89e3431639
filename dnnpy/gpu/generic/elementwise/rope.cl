// Turns PAIRS pairs of each row by the angles of its token's position, and copies the other columns.
//
// A row has COLUMNS tasks: first the pairs, then the rest. One work-item reads and writes both
// halves of a pair, so dst may be src.

#include "_codegen/include/dequantize.h"
#include "gpu/generic/elementwise/rotation.h"

#define COLUMNS (N - PAIRS)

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
    const idx left = left_run(task), right = right_run(task, 8);
    real8 l = src_value8(b, m, left), r = src_value8(b, m, right);
    turn8(ARGS, &l, &r, POSITION(b, m), task);
    store_result8(l, b, m, left);
    store_result8(r, b, m, right);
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
    const idx left = left_run(task), right = right_run(task, 1);
    real l = src_value(b, m, left), r = src_value(b, m, right);
    turn(ARGS, &l, &r, POSITION(b, m), task);
    store_result(l, b, m, left);
    store_result(r, b, m, right);
}
#endif
