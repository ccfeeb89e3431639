// Which tile of dst, and which part of K, a work item is.
//
// Tiles are TILE_M x TILE_N, numbered down bands of BAND tile rows, so that those in progress share
// operands in L2. The first WHOLE_TILES are one work item each. The rest would leave much of the
// device idle, so each of them is SPLITS splits, over parts of K. A grouped gemm is one matrix of
// all its groups' tiles, none of them split.

#include "gpu/nvidia/gemm/row_tiles.h"

#define TILES_M CEIL_DIV(M, TILE_M)
#define TILES_N CEIL_DIV(N, TILE_N)
#if HAS_offsets
#define WORK_COUNT (min(find_row_tile_by_warp(ARGS, INT_MAX, TILE_M).b, WHOLE_TILES / TILES_N) * TILES_N)
#else
#define WORK_COUNT (WHOLE_TILES + (BATCH * TILES_M * TILES_N - WHOLE_TILES) * SPLITS)
#endif
#define K_STEPS CEIL_DIV(K, TILE_K)
// A tile's last chunk (tile_epilogue.h) may reach below it.
#define bottom_of(work) min(M, (work).m + TILE_M)
// Beside packed weights src is most of the traffic, so the tiles that share its rows should be neighbours.
#define BAND (PACKED && N < 8192 ? 1 : 2048 / TILE_M)

typedef struct {
    int b, m, n;
    int first_step, end_step;
    int split, splits;
    int slot; // Its number among the tiles that are split.
    int end;  // Of its group's rows.
} Work;

// `count` is WORK_COUNT.
INLINE Work find_work(PARAMS, int index, int count) {
    Work work = {.end_step = K_STEPS, .splits = 1};
#if HAS_offsets
    const uint in_matrix = index, tiles_m = count / TILES_N;
#else
    if (index >= WHOLE_TILES) {
        const uint beyond = index - WHOLE_TILES;
        work.splits = SPLITS;
        work.slot = beyond / SPLITS;
        work.split = beyond % SPLITS;
        work.first_step = (uint)(K_STEPS * work.split) / SPLITS;
        work.end_step = (uint)(K_STEPS * (work.split + 1)) / SPLITS;
    }

    const uint tile = min(index, WHOLE_TILES) + work.slot;
    work.b = BATCH == 1 ? 0 : tile / (TILES_M * TILES_N);
    const uint in_matrix = tile - work.b * (TILES_M * TILES_N), tiles_m = TILES_M;
#endif
    const uint top = in_matrix / (BAND * TILES_N) * BAND, in_band = in_matrix % (BAND * TILES_N);
    const uint height = min((uint)BAND, tiles_m - top);
#if HAS_offsets
    const RowTile own = find_row_tile_by_warp(ARGS, top + in_band % height, TILE_M);
    work.b = own.b, work.m = own.m, work.end = own.end;
#else
    work.m = (top + in_band % height) * TILE_M;
#endif
    work.n = in_band / height * TILE_N;
    return work;
}

// For a persistent kernel.
#define FOR_EACH_WORK(index) \
    NO_UNROLL for (int index = get_group_id(0), count = WORK_COUNT; index < count; index += get_num_groups(0))
