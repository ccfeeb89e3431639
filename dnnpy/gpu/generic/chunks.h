// Deals a tensor out in chunks of 8 columns. A work-item takes SPAN chunks in a row, in row-major
// order, and may cross from one row to the next. The last chunk of a row may be partial.
//
//          | 8 | 8 | 8 |3|        SPAN = 3
//   row 0  | 0 | 0 | 0 |1|
//   row 1  | 1 | 1 | 2 |2|        (work-item numbers)
//
// The includer defines COLUMNS, and `process_chunk(PARAMS, b, m, n)`.

#ifndef SHEETS
#define SHEETS BATCH
#endif

INLINE void process_own_chunks(PARAMS) {
    const uidx per_row = CEIL_DIV(COLUMNS, 8);
    const ulong first = get_global_id(0) * (ulong)SPAN, count = (ulong)SHEETS * M * per_row;
    if (first >= count) return;
    const ulong row = first / per_row;
    idx b = SHEETS == 1 ? 0 : row / (uidx)M, m = row - (ulong)b * M, chunk = first - row * per_row;
#if SPAN == 1
    process_chunk(ARGS, b, m, chunk * 8);
#else
    for (idx left = min((ulong)SPAN, count - first); left > 0; chunk = 0) {
        const idx end = min(chunk + left, (idx)per_row);
        left -= end - chunk;
        for (; chunk < end; chunk++) process_chunk(ARGS, b, m, chunk * 8);
        if (++m == M) m = 0, b++;
    }
#endif
}
