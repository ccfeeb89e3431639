// The gemm for sm_75 and later. A work-group of WARPS warps makes one tile (tile_scheduler.h).
//
//    global memory --cp.async--> STAGES stages, TILE_K deep --ldmatrix--> two sets of fragments
//                                                                          --mma.sync--> sums
//
// Copies run STAGES - 1 steps ahead, and fragments one slice (32 bytes of K) ahead.
// Dense: each warp takes 64 columns of some rows. PACKED: each takes one strip and all the tokens.

#include "gpu/nvidia/ptx.h"
#include "gpu/nvidia/gemm/staging.h"
#include "gpu/nvidia/gemm/tile_scheduler.h"

#define THREADS (32 * WARPS)
#define ADDENDS 1
#define K_BYTES (TILE_K * ELEMENT_BYTES)
#define SLICES (K_BYTES / 32)
#define A_BYTES (TILE_M * K_BYTES)
#if PACKED
#define WARP_M TILE_M
#define WARP_N 32
#include "gpu/nvidia/gemm/fragments_packed.h"
#define B_BYTES (WARPS * STRIP_BYTES)
#else
#define WARP_N 64
#define WARP_M (TILE_M * TILE_N / (WARPS * WARP_N))
#include "gpu/nvidia/gemm/fragments_dense.h"
#define B_BYTES (TILE_N * K_BYTES)
#endif
#define STAGE_BYTES (A_BYTES + B_BYTES)
#define corner_of(warp) (int2)((warp) / (TILE_N / WARP_N) * WARP_M, (warp) % (TILE_N / WARP_N) * WARP_N)

#include "gpu/nvidia/gemm/tile_epilogue.h"
#include "gpu/nvidia/gemm/mma_loader.h"
#include "gpu/nvidia/gemm/mma_mainloop.h"

kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void mma_gemm(PARAMS) {
    SHARED_ARRAY(uchar, stages, SHARED_BYTES, 128);  // The epilogue's staging takes their place.
    const int count = WORK_COUNT;
#if HAS_offsets
    if (get_group_id(0) >= count) return;
#endif
    const Work work = find_work(ARGS, get_group_id(0), count);
    sum_t sums[HIGH * WIDE * 8] = {};
    mainloop(ARGS, sums, shared_address(stages), work);

    barrier(CLK_LOCAL_MEM_FENCE);
    const uint warp = get_local_id(0) / 32;
    const int2 corner = (int2)(work.m + corner_of(warp).x, work.n + corner_of(warp).y / 64 * 64);
    finish_tile(ARGS, sums, fetch_invariants(ARGS), stages, work, warp, corner);
}
