// The tile scheduler of a grouped gemm. `offsets` holds the end of each group's rows, and group b
// has weights b. Each group is cut into tiles from its own first row:
//
//   group       0       1         2          offsets = 5, 5, 12
//   tile    | 0 0 0 0 1 | | 2 2 2 2 3 3 3 |  of each row, for a height of 4
//
// A kernel that has found its tile sets M to the group's end, and goes on as a batched gemm does.
// The host launches enough tiles for any offsets that rise. Others give rows that exist, but may
// leave some out or repeat them.
//
// With ROW_ALIGNMENT, a group's first tile starts on a multiple of it, and the kernel must not store
// the rows before group_start(b).
//
// With RAGGED_K, `offsets` divides K instead: batch b sums from k_start(b) to k_end(b).

#if RAGGED_K
#define k_offset(b) min(max((idx)offsets_load_int(0, 0, b), (idx)0), (idx)K)
#define k_start(b) ((b) ? k_offset((b) - 1) : 0)
#define k_end(b) max(k_offset(b), (idx)k_start(b))
#else
#define RAGGED_K 0
#define k_start(b) 0
#define k_end(b) K
#endif

typedef struct { idx b, m, end; } RowTile;

#if HAS_offsets && !RAGGED_K
#ifndef ROW_ALIGNMENT
#define ROW_ALIGNMENT 1
#endif
#define group_end(b) min(max((idx)offsets_load_int(0, 0, b), (idx)0), M)
#define group_start(b) ((b) ? group_end((b) - 1) : 0)
#define tiles_between(start, end, height) ((idx)CEIL_DIV((uidx)max((end) - (start), (idx)0), (uidx)(height)))

// Beyond the last tile, m = end.
INLINE RowTile find_row_tile(PARAMS, idx tile, idx height) {
    for (idx b = 0, start = 0; b < BATCH; b++) {
        const idx end = group_end(b);
        if (start < end) start -= start % ROW_ALIGNMENT;
        const idx tiles = tiles_between(start, end, height);
        if (tile < tiles) return (RowTile){b, start + tile * height, end};
        tile -= tiles, start = end;
    }
    return (RowTile){0, 0, 0};
}

// BATCH if there is none.
INLINE idx group_of_row(PARAMS, idx m) {
    idx low = 0;
    for (idx high = BATCH; low < high;) {
        const idx middle = low + (high - low) / 2;
        if (group_end(middle) > m) high = middle;
        else low = middle + 1;
    }
    return low;
}

// Declares the batch and the first row of tile `tile` of matrix `sheet`. Here each sheet is one tile.
#define TILES_PER_SHEET(height) 1
#define ENTER_ROW_TILE(batch, row, sheet, tile, height)       \
    const RowTile own = find_row_tile(ARGS, sheet, height);   \
    if (own.m >= own.end) return;                             \
    const idx batch = own.b, row = own.m;                     \
    rt.m = own.end
#else
#define group_start(b) 0
#define TILES_PER_SHEET(height) CEIL_DIV((uidx)M, height)
#define ENTER_ROW_TILE(batch, row, sheet, tile, height) const idx batch = sheet, row = (tile) * (height)
#endif
