// Hopper's gemm. One work-group stays on each multiprocessor and walks over tiles (tile_scheduler.h).
//
//    warp 0        copies tiles of src and weights --+
//    warps 1..3    prepare scales and zero points  --+--> a ring of STAGES stages, TILE_K deep
//                                                    |    `full` and `empty` barriers guard each
//    warps 4..     GROUPS warpgroups multiply     <--+    and then finish the tile (tile_epilogue.h)
//
// For a convolution, all four of the first warps copy src (wgmma_patches.h).
// Dense: each warpgroup takes 64 rows of the tile; both operands come from shared memory.
// PACKED: each takes 64 or 128 columns, and dequantizes them into registers while its last wgmma runs.
// If the tile has only 64, each takes one of two SLICES of every stage's K instead.

#include "gpu/nvidia/hopper.h"
#include "gpu/nvidia/gemm/staging.h"
#include "gpu/nvidia/gemm/tile_scheduler.h"

#define WARPS (4 * GROUPS)
#define ADDENDS SLICES
#define A_BYTES (TILE_M * TILE_K * ELEMENT_BYTES)
#if PACKED
#define WARP_N (TILE_N * SLICES / WARPS)
#include "gpu/nvidia/gemm/fragments_packed.h"
#include "gpu/nvidia/gemm/wgmma_scales.h"
#define B_BYTES (TILE_N / 32 * STRIP_BYTES)
#else
#define WARP_M 16
#define WARP_N TILE_N
#include "gpu/nvidia/gemm/fragments_dense.h"
#define B_BYTES (TILE_N * 128)
#define SCALE_BYTES 0
#endif
#include "gpu/nvidia/gemm/tile_epilogue.h"

#define STAGE_BYTES (A_BYTES + B_BYTES + (SCALE_BYTES + 1023) / 1024 * 1024)
#define SUM_COUNT (TILE_M * TILE_N * SLICES / (32 * WARPS))

// The warpgroups share the registers. The first needs more to load several rounds of scales at once
// (wgmma_loader.h), or those of a ragged N one by one, or to look for its group as well.
#define GATHERS_ROUNDS (SCALE_BYTES > 2048 && SUM_COUNT <= 64 && !RAGGED_SCALES)
#if GATHERS_ROUNDS
#define FILLING_REGISTERS 120
#elif src_has_gaps
#define FILLING_REGISTERS (GROUPS > 2 ? 80 : 72)
#elif RAGGED_SCALES || (HAS_offsets && PACKED)
#define FILLING_REGISTERS 56
#else
#define FILLING_REGISTERS 40
#endif
#define SUMMING_REGISTERS (((512 / (GROUPS + 1) & ~7) * (GROUPS + 1) - FILLING_REGISTERS) / GROUPS & ~7)

#include "gpu/nvidia/gemm/wgmma_pipeline.h"
#include "gpu/nvidia/gemm/wgmma_loader.h"
#if src_has_gaps
#include "gpu/nvidia/gemm/wgmma_patches.h"
#endif
#if BYTE_TOKENS
#include "gpu/nvidia/gemm/wgmma_mainloop_bytes.h"
#else
#include "gpu/nvidia/gemm/wgmma_mainloop.h"
#endif

// The first four of the warps that will multiply make a tensor map each, and one the barriers too.
INLINE void set_up(PARAMS, Ring ring, global uchar* maps, local uint* draft, int warp) {
    if (warp == WARPS - 1 && get_local_id(0) % 32 < STAGES) {
        const Ring mine = {ring.start, get_local_id(0) % 32, 0};
        barrier_init(full_barrier(mine), SCALE_BYTES ? 2 : src_has_gaps ? 129 : 1);
        barrier_init(empty_barrier(mine), WARPS);
        publish_barriers();
    }
    if (warp < 4) make_map(ARGS, maps, draft, warp);
}

INLINE void multiply_tiles(PARAMS, Ring ring, local uchar* staging, int warp) {
    const Invariants invariants = fetch_invariants(ARGS);
    FOR_EACH_WORK(index) {
        const Work work = find_work(ARGS, index, count);
        sum_t sums[SUM_COUNT] = {};
        mainloop(ARGS, sums, &ring, work, warp);
        const int2 corner = (int2)(work.m + (PACKED ? 0 : 16 * warp), work.n + (PACKED ? warp / SHARERS * 64 : 0));
        finish_tile(ARGS, sums, invariants, staging, work, warp, corner);
    }
}

kernel __attribute__((reqd_work_group_size(128 + 32 * WARPS, 1, 1))) void wgmma_gemm(PARAMS) {
    SHARED_ARRAY(uchar, stages, STAGES * STAGE_BYTES + WARPS * 4096 + STAGES * 16, 1024);
    const int warp = warp_index();
    // Without `uniform`, the compiler works the address out in every stage, from a slow special register.
    Ring ring = {uniform(shared_address(stages)), 0, 0};
#if HAS_offsets
    await_last_kernel();
    if (get_group_id(0) >= WORK_COUNT) return;  // Or its warps would wait for each other's set-up.
#endif
    global uchar* maps = maps_ptr + (-(size_t)maps_ptr & 127) + get_group_id(0) * 512;

    if (warp < 4) {
#if GROUPS > 1
        release_registers(FILLING_REGISTERS);
#endif
#if src_has_gaps
        copy_patches(ARGS, ring, maps);
#else
        if (warp == 0) copy_operands(ARGS, ring, maps);
#endif
#if PACKED && HAS_SCALES
        else prepare_scales(ARGS, ring, warp - 1);
#endif
    } else {
        local uchar* staging = stages + STAGES * STAGE_BYTES;
        set_up(ARGS, ring, maps, (local uint*)staging + 32 * warp, warp - 4);
        await_setup();
#if GROUPS > 1
        claim_registers(SUMMING_REGISTERS);
#endif
        multiply_tiles(ARGS, ring, staging, warp - 4);
    }
}
