// A gemm for few tokens, bound by reading the weights once.
//
//                STRIPS x 32 columns          A work-group owns STRIPS strips (32 columns over all of K),
//             +--------+--------+--------+    FRAGMENTS x 8 tokens, and one of SPLITS splits of K. Within
//    slice 0  | warp 0 | warp 1 | warp 2 |    it K is sliced: a slice has a warp for each strip, and the
//    slice 1  | warp 3 | warp 4 | warp 5 | K  SLICES slices take turns, a step of UNITS x 32 rows each.
//    slice 0  | warp 0 | warp 1 | warp 2 |
//             +--------+--------+--------+    The slices' sums meet in shared memory, and the splits' sums
//                                             in the last split's work-group, always in the same order.

#include "gpu/nvidia/ptx.h"
#if PACKED
#include "gpu/nvidia/gemm/packed.h"
#else
#define BLOCKS 4
#endif

#define STEP (32 * UNITS)
#define GROUP_K (STEP / SCALE_GROUPS)
#define TOKENS (8 * FRAGMENTS)
#define STEPS CEIL_DIV(K, STEP)
#define COLUMNS (32 * STRIPS)

#include "gpu/nvidia/gemm/quads.h"
#include "gpu/nvidia/gemm/decode_scheduler.h"
#include "gpu/nvidia/gemm/decode_table.h"
#if src_type == TYPE_f8_e4m3
#include "gpu/nvidia/gemm/decode_fp8.h"
#else
#include "gpu/nvidia/gemm/decode_loader.h"
#include "gpu/nvidia/gemm/decode_step.h"
#endif
#if SHARES_TOKENS
#include "gpu/nvidia/gemm/decode_mainloop_shared.h"
#else
#include "gpu/nvidia/gemm/decode_mainloop_direct.h"
#endif
#include "gpu/nvidia/gemm/decode_epilogue.h"

kernel __attribute__((reqd_work_group_size(SLICES * COLUMNS, 1, 1))) void decode(PARAMS) {
    SHARED_ARRAY(SliceMemory, shared, SLICES + CEIL_DIV(TABLE_BYTES, sizeof(SliceMemory)), 128);
    Work work = find_work(ARGS);
#if HAS_offsets
    if (work.m >= (rt.m = work.end_row)) return;
#endif
    work.table = fill_table((local uint4*)(shared + SLICES));
    float sums[FRAGMENTS][8] = {};
    mainloop(ARGS, sums, work, shared[work.slice].tokens);
    finish_tile(ARGS, sums, shared, work);
}
