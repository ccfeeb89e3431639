// Reorders between any two layouts and types.

#include "_codegen/include/dequantize.h"

#if COPIES_BITS
#define converted(b, m, n) src_get(src_offset(b, m, n))
#else
#define converted(b, m, n) result(src_value(b, m, n), b, m, n)
#endif

#ifdef NIBBLE
// One work-item for each element. Two work-items must not write one byte at the same time, so a
// 4-bit dst takes two launches: NIBBLE 0 writes low halves, and 1 high halves.
kernel void reorder_ref(PARAMS) {
    const long item = get_global_id(0);
    if (item >= (long)BATCH * M * N) return;
    const idx n = item % N, m = item / N % M, b = item / N / M;
    const long offset = dst_offset(b, m, n);
    if (dst_bits == 4 && ((dst_first + offset) & 1) != NIBBLE) return;
    dst_put(offset, converted(b, m, n));
}
#else
// Walks a dense dst of PLACES elements in memory order, so that its writes are whole and in a row.
// The *_AT macros give the indices of a place, and IS_PADDING whether they lie outside the tensor.
INLINE dst_t element(PARAMS, place_t place) {
    if (IS_PADDING(place)) return 0;
    const idx b = BATCH_AT(place), m = ROW_AT(place), n = COLUMN_AT(place);
    return converted(b, m, n);
}

kernel void reorder_gather(PARAMS) {
    const place_t item = get_global_id(0);
#if dst_bits == 4
    if (item < PLACES / 2) dst_ptr[item] = element(ARGS, 2 * item) | element(ARGS, 2 * item + 1) << 4;
#else
    if (item < PLACES) dst_ptr[item] = element(ARGS, item);
#endif
}
#endif
