// The gemm for sm_80 and later. A work-group of four warps makes one tile (tile_scheduler.h).
//
//    global memory --cp.async--> STAGES stages, TILE_K deep --ldmatrix--> two sets of fragments
//                                                                          --mma.sync--> sums
//
// Copies run STAGES - 1 steps ahead, and fragments one slice (32 bytes of K) ahead.
// Dense: the warps lie 2 x 2 over the tile. PACKED: each takes one strip and all the tokens.

#include "gpu/nvidia/ptx.h"
#include "gpu/nvidia/gemm/tile_scheduler.h"

#define WARPS 4
#define K_BYTES (TILE_K * ELEMENT_BYTES)
#define SLICES (K_BYTES / 32)
#define A_BYTES (TILE_M * K_BYTES)
#if PACKED
#define WARP_M TILE_M
#define WARP_N 32
#include "gpu/nvidia/gemm/fragments_packed.h"
#define B_BYTES (WARPS * STRIP_BYTES)
#else
#define WARP_M (TILE_M / 2)
#define WARP_N 64
#include "gpu/nvidia/gemm/fragments_dense.h"
#define B_BYTES (TILE_N * K_BYTES)
#endif
#define STAGE_BYTES (A_BYTES + B_BYTES)

#include "gpu/nvidia/gemm/tile_epilogue.h"
#include "gpu/nvidia/gemm/mma_loader.h"
#include "gpu/nvidia/gemm/mma_mainloop.h"

kernel __attribute__((reqd_work_group_size(32 * WARPS, 1, 1))) void mma_gemm(PARAMS) {
    local uchar stages[STAGES * STAGE_BYTES] __attribute__((aligned(128)));
    const int count = WORK_COUNT;
#if HAS_offsets
    if (get_group_id(0) >= count) return;
#endif
    const Work work = find_work(ARGS, get_group_id(0), count);
    sum_t sums[HIGH * WIDE * 8] = {};
    mainloop(ARGS, sums, shared_address(stages), work);

    barrier(CLK_LOCAL_MEM_FENCE);
    const int warp = get_local_id(0) / 32;
    const int2 corner = PACKED ? (int2)(0, warp * WARP_N) : (int2)(warp / 2 * WARP_M, warp % 2 * WARP_N);
    finish_tile(ARGS, sums, stages + warp * 4096, work, warp, (int2)(work.m, work.n) + corner);
}
