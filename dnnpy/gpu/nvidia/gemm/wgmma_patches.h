// The loader of wgmma.cl for a convolution. The copy engine brings the weights, and the whole first
// warpgroup the patches: eight neighbouring threads share a row, and a pass is 16 rows.

#include "_codegen/include/patches.h"

#define PASSES (TILE_M / 16)

// A row's eight threads take turns to work out the patch of a pass.
INLINE void find_patches(PARAMS, Patch patches[PASSES], int top) {
    const int thread = get_local_id(0);
    Patch own;
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        if (pass % 8 == 0) own = patch_at(ARGS, top + thread / 8 + (pass + thread % 8) * 16);
        const int lane = (thread & 24) + pass % 8;
        const int2 start = (int2)(from_lane(own.start, lane), from_lane(own.start >> 32, lane));
        patches[pass] = (Patch){as_long(start), from_lane(own.gaps, lane)};
    }
}

INLINE void copy_patches(PARAMS, Ring ring, global const uchar* maps) {
    const uint thread = get_local_id(0);
    uint acquired = 0;
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index, count);
        Patch patches[PASSES];
        find_patches(ARGS, patches, work.m);
        if (index == get_group_id(0)) await_setup();
        const int columns = copied_columns(work.n);
        global const uchar* from_b = use_map(maps, b_map(columns), &acquired);
        NO_UNROLL for (int step = work.first_step; step < work.end_step; step++, advance(&ring)) {
            const uint stage = stage_address(ring), full = full_barrier(ring);
            const Tap tap = tap_at(ARGS, work.b, step * TILE_K + thread % 8 * (16 / ELEMENT_BYTES));
            barrier_wait(empty_barrier(ring), ring.phase ^ 1);
            if (thread == 0) {
                barrier_arrive_expecting(full, B_BYTES / TILE_N * columns);
                copy_weights(stage + A_BYTES, from_b, B_MATRIX_BYTES(work.b) / 16, work.n, columns, step, full);
            }
            UNROLL for (int pass = 0; pass < PASSES; pass++)
                copy_async(stage + swizzled(16 * thread) + pass * 2048, src_ptr + patch_offset(work.b, patches[pass], tap),
                           patch_has(work.b, patches[pass], tap) ? 16 : 0);
            arrive_after_copies(full);
        }
    }
    wait_all_copies();
}
