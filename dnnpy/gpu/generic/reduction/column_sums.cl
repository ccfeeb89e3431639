// Sums the ROWS rows of src. A work-group takes COLUMNS columns; each of its SLICES lines of
// work-items sums every SLICES-th row, and the first line adds the partial sums up in order.

kernel __attribute__((reqd_work_group_size(COLUMNS, SLICES, 1))) void column_sums(PARAMS) {
    local real partial[SLICES][COLUMNS];
    const idx n = get_global_id(0);
    const int column = get_local_id(0), slice = get_local_id(1);

    real sum = 0;
    if (n < N)
        for (idx row = slice; row < ROWS; row += SLICES) sum += src_load(0, row, n);
    partial[slice][column] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);

    if (slice > 0 || n >= N) return;
    for (int other = 1; other < SLICES; other++) sum += partial[other][column];
    store_result(sum, 0, 0, n);
}
