// Sums a tile over a part of K, one group at a time.
//
// Integer zero points that the decoder has not subtracted are corrected for after each group:
//
//   sum (a - za)(b - zb)  =  sum ab  -  zb sum a  -  za (sum b - length zb)
//
// A product with ones gives the sums of a and of b. The terms may wrap, and the result is exact.

#define SCALES_GROUPS (SCALING == PER_K_GROUP || SRC_SCALE_GROUPS)
#define CORRECTS_WEIGHTS (HAS_weights_zero_points && !FOLDS_ZERO_POINTS)

#if SCALES_GROUPS
#define TOTAL float
#else
#define TOTAL SUM
#endif
typedef BY_ROW(TOTAL) Totals;
typedef BY_ROW(uint) Wrapping;

// Declares a parameter of src for the rows of fragment i.
#define ROW_PARAMETER(type, name, load, at, i, k) \
    BY_ROW(type) name;                            \
    UNROLLED for (int r = 0; r < FRAGMENT_ROWS; r++) AT_ROW(name, r) = load(at.b, ROW(at, i * FRAGMENT_ROWS + r), k)

INLINE void sum_group(
        PARAMS, Work at, idx first, idx end, const Parameters* columns, Sums sums[ROW_FRAGMENTS][COLUMN_FRAGMENTS]) {
    Sums row_sums[ROW_FRAGMENTS];
    SUM column_sums[COLUMN_FRAGMENTS];
    FOR_ROWS(i) row_sums[i] = 0;
    FOR_COLUMNS(j) column_sums[j] = 0;

    idx k = first;
#pragma unroll 1
    do {
        FragmentA a[DEPTH][ROW_FRAGMENTS];
        Codes codes[VECTORS][COLUMN_FRAGMENTS];
        load_weights(ARGS, at, k, codes);
        load_src(ARGS, at, k, a);
        prefetch_step(ARGS, at, k);
        UNROLLED for (int d = 0; d < DEPTH; d++) {
            FOR_COLUMNS(j) {
                const FragmentB b = decode(codes, d, j, columns[j]);
                FOR_ROWS(i) sums[i][j] = multiply(a[d][i], b, sums[i][j]);
#if HAS_src_zero_points
                column_sums[j] = MATRIX_MAD((A_ARGUMENT)IN_EACH_FIELD(1), PASTE(as_, B_ARGUMENT)(b), column_sums[j]);
#endif
            }
            if (SUMS_ROWS) FOR_ROWS(i) row_sums[i] = multiply(a[d][i], (FragmentB)IN_EACH_FIELD(1), row_sums[i]);
        }
    } while (K_GROUP != STEP && (k += STEP) < end);

#if HAS_src_zero_points || CORRECTS_WEIGHTS
    FOR_ROWS(i) {
        ROW_PARAMETER(uint, zeros, src_zero_points_load_int, at, i, first);
#if HAS_src_reductions
        ROW_PARAMETER(int, given, src_reductions_load_int, at, i, first);
        if (K_GROUP || first == 0) row_sums[i] = given;
#endif
        FOR_COLUMNS(j) {
            const uint zero = columns[j].zero;
            Wrapping sum = PASTE(as_, BY_ROW(uint))(sums[i][j]) - zero * PASTE(as_, BY_ROW(uint))(row_sums[i]);
            if (HAS_src_zero_points) sum -= zeros * (column_sums[j] - (end - first) * zero);
            sums[i][j] = PASTE(as_, BY_ROW(int))(sum);
        }
    }
#endif
}

INLINE void mainloop(PARAMS, Work at, idx first, idx end, Totals totals[ROW_FRAGMENTS][COLUMN_FRAGMENTS]) {
    if (first >= end) return;
#pragma unroll 1
    do {
        const idx length = K_GROUP ? min((idx)K_GROUP, end - first) : end - first;
        Parameters columns[COLUMN_FRAGMENTS];
        FOR_COLUMNS(j) columns[j] = load_parameters(ARGS, at, j, first);
#if SCALES_GROUPS
        Sums sums[ROW_FRAGMENTS][COLUMN_FRAGMENTS];
        FOR_ROWS(i) FOR_COLUMNS(j) sums[i][j] = 0;
        sum_group(ARGS, at, first, first + length, columns, sums);
        FOR_ROWS(i) {
            // These come with every group, so each lane loads one row's, and all get all.
            const float own = src_scales_load(at.b, ROW(at, i * FRAGMENT_ROWS + LANE % FRAGMENT_ROWS), first);
            Totals scales;
            UNROLLED for (int r = 0; r < FRAGMENT_ROWS; r++) AT_ROW(scales, r) = sub_group_broadcast(own, r);
            FOR_COLUMNS(j) {
                Totals sum = PASTE(convert_, BY_ROW(float))(sums[i][j]);
                if (SRC_SCALE_GROUPS) sum *= scales;
                totals[i][j] += SCALING == PER_K_GROUP ? sum * columns[j].scale : sum;
            }
        }
#else
        sum_group(ARGS, at, first, first + length, columns, totals);
#endif
        first += length;
    } while (K_GROUP && first < end);
}
