// Stores a tile. A lane sums a column, but the epilogue is fastest on 8 neighbours in a row, so
// one fragment's rows at a time pass through local memory, where the splits of K also meet.

typedef PASTE(TOTAL, 8) Total8;
typedef struct { TOTAL at[FRAGMENT_ROWS][COLUMNS]; } Stage;

#if SPLITS > 1
#define stage_barrier() barrier(CLK_LOCAL_MEM_FENCE)
#else
#define stage_barrier() sub_group_barrier(CLK_LOCAL_MEM_FENCE)
#endif

// Columns n to n + 7 of row m, as far as they exist.
INLINE void store_totals(PARAMS, Total8 total, idx b, idx m, idx n) {
    const bool is_whole = N % 8 == 0 || n + 8 <= N;
#if EXACT_SUMS
    if (is_whole)
        dst_put8(b, m, n, total);
    else
        for (; n < N; n++, total = total.s12345670) dst_put(dst_offset(b, m, n), total.s0);
#else
    float8 x = convert_float8(total);
    if (!SRC_SCALE_GROUPS) x *= src_scales_load(b, m, 0);
    if (SCALING == AT_END && is_whole)
        x *= weights_scales_load8(b, 0, n);
    else if (SCALING == AT_END)
        UNROLLED for (int i = 0; i < 8; i++) x[i] *= weights_scales_load(b, 0, min(n + i, (idx)N - 1));
#ifdef GLU
    if (is_whole)
        put_gated4(ARGS, gated_result4(ARGS, x, b, m, n), b, m, n);
    else
#pragma unroll 1
        for (; n < N; n += 2, x = x.s23456701)
            dst_put(dst_offset(b, m, n / 2), gated_result(ARGS, x.s0, x.s1, b, m, n));
#else
    store_result_upto8(ARGS, x, b, m, n);
#endif
#endif
}

INLINE void finish_tile(PARAMS, Work at, Totals totals[ROW_FRAGMENTS][COLUMN_FRAGMENTS], local Stage* stages) {
    // Not unrolled, so that there is one copy of the epilogue; and no register is indexed.
#pragma unroll 1
    for (int pass = 0; pass < ROW_FRAGMENTS; pass++) {
        FOR_ROWS(i) if (i == pass) FOR_COLUMNS(j)
            UNROLLED for (int r = 0; r < FRAGMENT_ROWS; r++)
                stages[at.split].at[r][j * LANES + LANE] = AT_ROW(totals[i][j], r);
        stage_barrier();
#pragma unroll 1
        for (uint chunk = at.split * LANES + LANE; chunk < FRAGMENT_ROWS * COLUMNS / 8; chunk += SPLITS * LANES) {
            Total8 total = ((local Total8*)stages)[chunk];
#pragma unroll 1
            for (int split = 1; split < SPLITS; split++) total += ((local Total8*)(stages + split))[chunk];
            const idx m = at.m + pass * FRAGMENT_ROWS + chunk / (COLUMNS / 8), n = at.n + chunk % (COLUMNS / 8) * 8;
            if ((!RAGGED || m >= group_start(at.b)) && m < M && n < N) store_totals(ARGS, total, at.b, m, n);
        }
        if (ROW_FRAGMENTS > 1) stage_barrier();
    }
}
