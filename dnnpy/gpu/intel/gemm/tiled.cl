// The batch-by-feature gemm: each sub-group decodes the weights of its own tile in registers.
//
//      K:  | slice 0       | slice 1       | ...      one sub-group each, all on the same tile
//          | group | group | group | group |          summed unscaled, then scaled once
//
// SLICES  sub-groups that share K when there are too few tiles to fill the device. Their sums meet
//         in local memory, in a fixed order.
// K_GROUP   a run of K, in whole steps of LANES, over which no parameter changes; 0 for no limit
// See tile.h for the tile and the other parameters.

#include "gpu/intel/gemm/tile.h"

INLINE void sum_k_group(PARAMS, Corner at, idx start, idx end, Group group, operand2* sums) {
    for (idx k = start; k < end; k += LANES) {
        operand rows[ROWS];
        uint2 words;
        load_rows(ARGS, at, k, rows);
#define MULTIPLY(i) accumulate(sums, rows, i, next_weights(ARGS, at, k, i, &words, &group))
        FOR_EACH_LANE(MULTIPLY);
    }
}

SUBGROUP_KERNEL __attribute__((reqd_work_group_size(SLICES * LANES, 1, 1)))
void gemm_tiled(PARAMS) {
    ENTER_ROW_TILE(b, top, get_group_id(2), get_group_id(0), ROWS);
    const Corner at = {b, top, get_group_id(1) * PANEL};
    const int slice = SLICES > 1 ? SUBGROUP_ID : 0;
    const idx share = CEIL_DIV(K, SLICES * LANES) * LANES;
    const idx last = min((slice + 1) * share, (idx)K);

    total2 totals[ROWS];
    UNROLLED for (int r = 0; r < ROWS; r++) totals[r] = 0;
    for (idx start = slice * share, end; start < last; start = end) {
#if K_GROUP
        end = start + min(K_GROUP - start % K_GROUP, last - start);
#else
        end = last;
#endif
        const Group group = load_group(ARGS, at, start);
#if SCALING == PER_K_GROUP
        operand2 sums[ROWS];
        clear(sums);
        sum_k_group(ARGS, at, start, end, group, sums);
        UNROLLED for (int r = 0; r < ROWS; r++) totals[r] += SCALED(sums[r], group, at, r, start);
#else
        sum_k_group(ARGS, at, start, end, group, totals);
#endif
    }

#if SLICES > 1
    local total2 partial[SLICES][ROWS][LANES];
    UNROLLED for (int r = 0; r < ROWS; r++) partial[slice][r][LANE] = totals[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int r = slice; r < min((idx)ROWS, M - at.m); r += SLICES) {
        total2 total = 0;
        for (int other = 0; other < SLICES; other++) total += partial[other][r][LANE];
        store_row(ARGS, at, r, total);
    }
#else
    store_tile(ARGS, at, totals);
#endif
}
