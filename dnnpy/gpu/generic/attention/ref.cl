// The reference: a work-item takes 8 columns of one row, and walks its keys one at a time.

#include "_codegen/include/attention/paging.h"
#include "_codegen/include/attention/softmax.h"

kernel void attention(PARAMS) {
    const ulong item = get_global_id(0), chunks = CEIL_DIV(VALUE_SIZE, 8);
    if (item / chunks >= TILES) return;
    const Tile tile = tile_at(ARGS, item / chunks, 0);
    if (!has_work(tile)) return;
    const Row row = row_of(tile, 0);
    const idx n = item % chunks * 8;

    Partial total = EMPTY_PARTIAL;
    for (idx key = row.keys.first; key < row.keys.end; key++) {
        const Slot slot = slot_of(ARGS, tile, key);
        real dot = 0;
        for (idx d = 0; d < HEAD_SIZE; d++)
            dot += DEQUANTIZED(query, , flat_head(row), row.token, d) *
                   DEQUANTIZED(key, , flat_page(tile, slot), slot.index, d);
        const real8 values = read_value(ARGS, flat_page(tile, slot), slot.index, n);
        total = merged(total, (Partial){values, {masked_score(ARGS, row, key, dot), 1}});
    }
    store_row(ARGS, row, n, total);
}
