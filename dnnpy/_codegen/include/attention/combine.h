// Joins the splits of a row's keys, in a fixed order. A tile with one split stores its rows itself.
// The others leave partials in the scratchpad, and `combine` runs a work-group for each row:
//
//              | 8 columns | 8 columns |
//   splits 0 2 |     0     |     1     |        COMBINE_PARTS = 2
//   splits 1 3 |     2     |     3     |        (work-items)

#include "_codegen/include/attention/softmax.h"
#include "_codegen/include/attention/tiles.h"

#define VALUE_CHUNKS CEIL_DIV(VALUE_SIZE, 8)
#define partial_row(tile, r, split) (((long)(tile).index * USED_ROWS + (r)) * SPLITS + (split))
#define partial_values(at, n) ((global float4*)partial_dst_ptr + ((at) * VALUE_CHUNKS + (n) / 8) * 2)
#define partial_softmax(at) ((global float2*)partial_softmax_ptr)[at]

// Columns n to n + 7 of the tile's row r, if they exist.
INLINE void store_split(PARAMS, Tile tile, idx r, idx n, Partial partial) {
    if (!has_work(tile) || r >= tile.rows || n >= VALUE_SIZE) return;
    if (tile.splits == 1) {
        store_row(ARGS, row_of(tile, r), n, partial);
        return;
    }
    const long at = partial_row(tile, r, tile.split);
    partial_values(at, n)[0] = partial.values.lo;
    partial_values(at, n)[1] = partial.values.hi;
    if (n == 0) partial_softmax(at) = (float2)(partial.softmax.max, partial.softmax.sum);
}

// The work-group is `parts` rows of `width` work-items. Each of the first row gets the merge of
// its column. It takes 10 floats of `shared` for each work-item.
INLINE Partial merged_in_group(Partial own, const int parts, const int width, local float* shared) {
    if (parts == 1) return own;
    const int item = get_local_id(0);
    local float2* softmaxes = (local float2*)(shared + 8 * parts * width);
    ((local float8*)shared)[item] = own.values;
    softmaxes[item] = (float2)(own.softmax.max, own.softmax.sum);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < width)
        for (int at = item + width, part = 1; part < parts; part++, at += width)
            own = merged(own, (Partial){((local float8*)shared)[at], {softmaxes[at].x, softmaxes[at].y}});
    return own;
}

// Part `part` of the splits of the tile's row r, from column n on.
INLINE Partial merged_splits(PARAMS, Tile tile, idx r, idx n, idx part) {
    Partial total = EMPTY_PARTIAL;
    for (idx first = part; first < tile.splits; first += 4 * COMBINE_PARTS) {
        Partial loaded[4];  // All before the first is used, so that their latencies overlap.
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const long at = partial_row(tile, r, min(first + i * COMBINE_PARTS, tile.splits - 1));
            const float2 softmax = partial_softmax(at);
            loaded[i] = (Partial){(float8)(partial_values(at, n)[0], partial_values(at, n)[1]), {softmax.x, softmax.y}};
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (first + i * COMBINE_PARTS < tile.splits) total = merged(total, loaded[i]);
    }
    return total;
}

#if LAST_SPLIT_COMBINES
// On a CPU a launch costs more than the join, so the split that ends last does it.
INLINE void end_split(PARAMS, Tile tile) {
    if (tile.splits == 1 || __atomic_add_fetch(split_k_ptr + tile.index, 1, __ATOMIC_ACQ_REL) < tile.splits) return;
    split_k_ptr[tile.index] = 0;
    for (idx r = 0; r < tile.rows; r++)
        for (idx n = 0; n < VALUE_SIZE; n += 8) store_row(ARGS, row_of(tile, r), n, merged_splits(ARGS, tile, r, n, 0));
}
#else
#define end_split(params, tile)

kernel __attribute__((reqd_work_group_size(COMBINE_PARTS * VALUE_CHUNKS, 1, 1))) void combine(PARAMS) {
    local float shared[10 * COMBINE_PARTS * VALUE_CHUNKS] __attribute__((aligned(32)));
    const uint group = get_group_id(0), item = get_local_id(0);
    const Tile tile = tile_at(ARGS, group / (uint)USED_ROWS, 0);
    const idx r = group % (uint)USED_ROWS, n = item % VALUE_CHUNKS * 8;
    if (r >= tile.rows || tile.splits == 1) return;

    const Partial own = merged_splits(ARGS, tile, r, n, item / VALUE_CHUNKS);
    const Partial total = merged_in_group(own, COMBINE_PARTS, VALUE_CHUNKS, shared);
    if (item < VALUE_CHUNKS) store_row(ARGS, row_of(tile, r), n, total);
}
#endif
