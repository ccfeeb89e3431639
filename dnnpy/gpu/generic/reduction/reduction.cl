// dst = FINISH(the combination of TERM(src) over the reduced axes). tiles.h has the tiling.

#include "_codegen/include/eltwise.h"
#define PARTS 1
#include "gpu/generic/reduction/tiles.h"

INLINE real finished(PARAMS, real x) {
    typedef real T;
    FINISH
    return x;
}

INLINE void store_total(PARAMS, long result, real total) {
    const uidx output = result / N;
    store_result(finished(ARGS, total), output / M, output % M, result % N);
}

#ifdef LANES
INLINE void reduce_task(PARAMS, Task task, local real* shared) {
    typedef real8 T;
    real8 sums[HELD][PARTS];
    FOR_HELD(h) sums[h][0] = IDENTITY;
    FOR_OWN_CHUNKS(task, step, h) {
        const Place at = chunk_at(ARGS, task, step, h);
        const real8 x = read_chunk(ARGS, at);
        sums[h][0] = with_terms(ARGS, sums[h][0], TERM(x), at);
    }
#pragma unroll 1
    for (idx h = 0; h < HELD_RESULTS; h++) {
        real values[WIDTH];
        join_task(task, sums, HELD_RESULTS > 1 ? h : 0, values, shared);
        if (task.lane > 0 || !task.exists || task.column + h * 8 >= COLUMNS) continue;
        if (SPLITS > 1) {
            publish_partials(ARGS, task, h, values);
            continue;
        }
#if ALONG_ROWS
        store_total(ARGS, task.output, values[0]);
#else
        real8 x = (real8)(values[0], values[1], values[2], values[3], values[4], values[5], values[6],
                          values[7]);
#pragma unroll 1
        for (int k = 0; k < 8; k++, x = x.s12345670) x.s0 = finished(ARGS, x.s0);
        store_result_upto8(ARGS, x, (uidx)task.output / M, (uidx)task.output % M, task.column + h * 8);
#endif
    }
}

IN_GROUPS reduce_tiles(PARAMS) {
    local real shared[GROUP * WIDTH];
    for (idx turn = 0; turn < TASKS_EACH; turn++) reduce_task(ARGS, task_at(ARGS, turn), shared);
}

IN_GROUPS join_splits(PARAMS) {
    local real shared[GROUP];
    real total;
    const long result = join_partials(ARGS, (long)OUTPUTS * N, SPLITS, &total, shared);
    if (result >= 0) store_total(ARGS, result, total);
}
#else
INLINE real term_of(PARAMS, long result, long k) {
    typedef real T;
    const Place at = place_of_term(ARGS, result, k);
    const real x = AT(src_value, at);
    return TERM(x);
}

kernel void reduce_ref(PARAMS) {
    const long result = get_global_id(0);
    if (result >= (long)OUTPUTS * N) return;
    real total;
    REDUCE(total, k, TERMS, term_of(ARGS, result, k))
    store_total(ARGS, result, total);
}
#endif
