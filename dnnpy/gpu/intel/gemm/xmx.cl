// The gemm on Intel's matrix engines. Each sub-group loads its own fragments, and those that lie
// side by side share them through the cache.
//
//        SUBGROUPS_N x COLUMNS
//      +---------+---------+
//      |         |         | ROWS       With too few tiles to fill the device, SPLITS sub-groups
//      +---------+---------+            take each tile, and a part of K each. Their sums meet in
//      |         |         |            local memory, in a fixed order.
//      +---------+---------+
//        SUBGROUPS_M x ROWS
//
// STEP     the k of one pass of the main loop
// K_GROUP  a run of K, in whole steps, over which no parameter changes; 0 for all of K
// SCALING  when the weights' scale is applied: AT_END, PER_K_GROUP or PER_WEIGHT

#include "_codegen/include/row_tiles.h"
#include "gpu/intel/xmx.h"

#define ROW_FRAGMENTS (ROWS / FRAGMENT_ROWS)
#define COLUMN_FRAGMENTS (COLUMNS / LANES)
#define DEPTH (STEP / FRAGMENT_K)
#define FOR_ROWS(i) UNROLLED for (int i = 0; i < ROW_FRAGMENTS; i++)
#define FOR_COLUMNS(j) UNROLLED for (int j = 0; j < COLUMN_FRAGMENTS; j++)

// A sub-group's first row and column, and its place in the work-group.
typedef struct { idx b, m, n; int down, across, split; } Work;

// Rows and columns beyond the tensors read the last one, or zeros, and are never stored.
#define ROW(at, r) min((at).m + (r), M - 1)
#define COLUMN(at, j) min((at).n + (j) * LANES + LANE, (idx)N - 1)

#include "gpu/intel/gemm/xmx_loader.h"
#include "gpu/intel/gemm/xmx_decoder.h"
#include "gpu/intel/gemm/xmx_mainloop.h"
#include "gpu/intel/gemm/xmx_epilogue.h"

// Work-groups go through bands of this many rows of tiles, so that those that run together share
// both operands in the last-level cache.
#define BAND 8u

// The work-group's tile, as its row and column among the tiles.
INLINE uint2 find_tile(PARAMS) {
    const uint across = CEIL_DIV(N, SUBGROUPS_N * COLUMNS), down = (uint)get_num_groups(0) / across;
    const uint group = get_group_id(0), top = group / (BAND * across) * BAND;
    const uint height = min(down - top, BAND), place = group - top * across;
    return (uint2)(top + place % height, place / height);
}

INLINE Work find_work(idx b, idx m, idx n) {
    const uint subgroup = SUBGROUP_ID;
    Work at = {.b = b, .split = subgroup % SPLITS};
    at.across = subgroup / SPLITS % SUBGROUPS_N;
    at.down = subgroup / SPLITS / SUBGROUPS_N % SUBGROUPS_M;
    at.m = m + at.down * ROWS;
    at.n = n + at.across * COLUMNS;
    return at;
}

SUBGROUP_KERNEL __attribute__((reqd_work_group_size(SUBGROUPS_M * SUBGROUPS_N * SPLITS * LANES, 1, 1)))
void gemm_xmx(PARAMS) {
    local Stage stages[SUBGROUPS_M * SUBGROUPS_N][SPLITS] __attribute__((aligned(32)));
    const uint2 tile = find_tile(ARGS);
    ENTER_ROW_TILE(b, top, RAGGED ? tile.x : get_group_id(1), tile.x, SUBGROUPS_M * ROWS);
    const Work at = find_work(b, top, tile.y * SUBGROUPS_N * COLUMNS);
    const idx unit = K_GROUP ? K_GROUP : STEP, share = CEIL_DIV(CEIL_DIV((long)K, unit), SPLITS) * unit;
    const idx first = min((long)at.split * share, (long)K);
    const idx end = at.m < M && at.n < N ? first + min(share, (idx)K - first) : first;

    Totals totals[ROW_FRAGMENTS][COLUMN_FRAGMENTS];
    FOR_ROWS(i) FOR_COLUMNS(j) totals[i][j] = 0;
    mainloop(ARGS, at, first, end, totals);
    finish_tile(ARGS, at, totals, stages[at.down * SUBGROUPS_N + at.across]);
}
