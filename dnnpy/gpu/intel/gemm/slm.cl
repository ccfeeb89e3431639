// The gemm for many rows: a work-group decompresses each tile of weights once, into local memory.
//
//      shared: DEPTH x PANEL          dst: SUBGROUPS * ROWS x PANEL
//      +--------------------+         +--------------------+
//      | sub-group 0 writes |         | sub-group 0 sums   |   every sub-group reads
//      | sub-group 1 writes |   -->   | sub-group 1 sums   |   all of the shared tile
//      | ...  SHARE k each  |         | ...    ROWS each   |
//      +--------------------+         +--------------------+
//
// See tile.h for the tile and the other parameters.

#include "gpu/intel/gemm/tile.h"

#define SHARE (DEPTH / SUBGROUPS)

SUBGROUP_KERNEL __attribute__((reqd_work_group_size(SUBGROUPS * LANES, 1, 1)))
void gemm_slm(PARAMS) {
    local operand2 shared[DEPTH][LANES];
    const int subgroup = SUBGROUP_ID;
    ENTER_ROW_TILE(b, top, get_group_id(2), get_group_id(0), SUBGROUPS * ROWS);
    const Corner at = {b, top + subgroup * ROWS, get_group_id(1) * PANEL};

    operand2 sums[ROWS];
    clear(sums);
    for (idx start = 0; start < K; start += DEPTH) {
        const idx depth = min((idx)DEPTH, (idx)K - start);
        const int first = subgroup * SHARE;
        if (first < CEIL_DIV(depth, LANES) * LANES) {
            Group group = load_group(ARGS, at, start + first);
            uint2 words;
            UNROLLED for (int i = 0; i < SHARE; i++)
                shared[first + i][LANE] = next_weights(ARGS, at, start + first, i, &words, &group);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        // A sub-group with no rows of its own still decompresses its share.
#pragma unroll 1
        for (int step = 0; step < (at.m < M ? depth : 0); step += LANES) {
            operand rows[ROWS];
            load_rows(ARGS, at, start + step, rows);
#define MULTIPLY(i) accumulate(sums, rows, i, shared[step + i][LANE])
            FOR_EACH_LANE(MULTIPLY);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    store_tile(ARGS, at, sums);
}
