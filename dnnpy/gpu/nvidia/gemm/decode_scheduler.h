// Which tokens, columns and steps of K a warp of decode.cl takes.

#include "gpu/nvidia/gemm/row_tiles.h"

// From token m and column n, steps `first`, `first + SLICES` and so on below `end`.
typedef struct {
    int b, m, n;
    int end_row;        // Of its group.
    uint first, end;
    uint tile, split;
    int slice, member;  // The thread's slice, and its number in that.
    int column, rows;   // It finishes this column, for every SLICES-th of `rows` tokens from m + slice.
    uint table;         // See decode_table.h.
} Work;

INLINE Work find_work(PARAMS) {
    const int lane = get_local_id(0) % 32;
    Work work = {.slice = get_local_id(0) / COLUMNS, .member = get_local_id(0) % COLUMNS};
    work.tile = get_group_id(0) / SPLITS, work.split = get_group_id(0) % SPLITS;
    const uint row = work.tile / CEIL_DIV(N, COLUMNS);
#if HAS_offsets
    const RowTile own = find_row_tile_by_warp(ARGS, row, TOKENS);
    work.b = own.b, work.m = own.m, work.end_row = rt.m = own.end;
#else
    work.b = BATCH == 1 ? 0 : row / CEIL_DIV(M, TOKENS);
    work.m = (row - work.b * CEIL_DIV(M, TOKENS)) * TOKENS;
#endif
    work.column = work.tile % CEIL_DIV(N, COLUMNS) * COLUMNS + work.member;
    work.n = N % COLUMNS ? min(work.column - lane, (N - 1) / 32 * 32) : work.column - lane;
    work.rows = work.column < N ? min(TOKENS, M - work.m) - work.slice : 0;
    work.first = STEPS * work.split / SPLITS + work.slice;
    work.end = STEPS * (work.split + 1) / SPLITS;
    return work;
}
