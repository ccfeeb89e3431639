// Which tokens, columns and steps of K a warp of decode.cl takes.

#define own_slice() (get_local_id(0) / COLUMNS)
#define own_column() (get_local_id(0) % COLUMNS)

// From token m and column n, steps `first`, `first + SLICES` and so on below `end`.
typedef struct {
    int b, m, n;
    uint first, end;
    uint tile, split;
    int column; // The one that this thread finishes.
} Work;

INLINE Work find_work(PARAMS) {
    Work work = {.tile = get_group_id(0) / SPLITS, .split = get_group_id(0) % SPLITS};
    const int lane = get_local_id(0) % 32, slice = own_slice();
    const uint row = work.tile / CEIL_DIV(N, COLUMNS);
    work.b = BATCH == 1 ? 0 : row / CEIL_DIV(M, TOKENS);
    work.m = (row - work.b * CEIL_DIV(M, TOKENS)) * TOKENS;
    work.column = work.tile % CEIL_DIV(N, COLUMNS) * COLUMNS + (int)own_column();
    work.n = N % COLUMNS ? min(work.column - lane, (N - 1) / 32 * 32) : work.column - lane;
    work.first = STEPS * work.split / SPLITS + slice;
    work.end = STEPS * (work.split + 1) / SPLITS;
    return work;
}
