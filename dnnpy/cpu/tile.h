// What the CPU gemms share. A work-group is one work-item, which computes one tile of dst in
// private memory, a block of K at a time, and then sends it through the epilogue.
//
//   TILE_M, TILE_N   the tile, chosen for each call so that every core has work
//   MAX_M, MAX_N     their bounds, which size the arrays
//   DEPTH            the block of K
//   PIECE            rows of the weights that share scales and zero points; 0 for all
//   SRC_BY_COLUMNS   src is contiguous along M
//   PANEL            columns of the weights that are read together
//   INTEGER_TERMS    sums are s32 and scaled last; else f32, of dequantized values
//   NIBBLE_WORDS     the weights are u4 or s4, packed as `nibble_words` describes

// The type hint keeps Intel's runtime from vectorizing across work-items.
#define CPU_KERNEL kernel __attribute__((reqd_work_group_size(1, 1, 1), vec_type_hint(float8)))
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define CACHE_ALIGNED __attribute__((aligned(64)))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define VECTORS (PANEL / 8)

// A hint only: it reads nothing, so the address may lie outside the tensor. OpenCL's own prefetch
// is a function call, which spills every vector register.
#if NATIVE_PREFETCH
#define prefetch_address(address) __builtin_prefetch((const void*)(size_t)(address))
#else
#define prefetch_address(address) ((void)0)
#endif
#define prefetch_element(t, offset)                 \
    prefetch_address((global const uchar*)t##_ptr + \
                     (t##_bits == 4 ? (offset) >> 1 : (offset) * (t##_bits / 8)))

#define load_real(t, b, i, j) t##_load(b, i, j)
#define load_real8(t, b, i, j) t##_load8(b, i, j)
#if INTEGER_TERMS
typedef int term;
typedef int8 term8;
#define load_term(t, b, i, j) t##_load_int(b, i, j)
#define load_term8(t, b, i, j) decode_term8(t, t##_get8(b, i, j))
#define decode_term8(t, raw) (t##_type == TYPE_s4 ? decode8_s4(raw) : convert_int8(raw))
#define load_factor8(t, b, i, j) ((int8)1)
#define load_factor(t, b, i, j) 1
#define convert_term8(v) (v)
#else
typedef float term;
typedef float8 term8;
#define load_term load_real
#define load_term8 load_real8
#define decode_term8(t, raw) t##_decode8(raw)
#define load_factor load_real
#define load_factor8 load_real8
#define convert_term8(v) convert_float8(v)
#endif

// Defines a function that loads columns j..j+7 of a tensor, with 0 for those from `width` on.
// Callers stay below `width` rounded up to `step`.
#define RAGGED_LOADER(name, type, t, load, width, step)                               \
    INLINE type##8 name(PARAMS, idx b, idx i, idx j) {                                \
        if (width % step == 0 || j + 8 <= width) return load##8(t, b, i, j);          \
        union { type##8 all; type lanes[8]; } v = {0};                                \
        if (width % 8)                                                                \
            ROLLED for (idx c = j; c < width; c++) v.lanes[c - j] = load(t, b, i, c); \
        return v.all;                                                                 \
    }
RAGGED_LOADER(src8, term, src, load_term, K, 8)
RAGGED_LOADER(weights8, term, weights, load_term, N, PANEL)
#if HAS_src_zero_points
RAGGED_LOADER(src_zeros8, term, src_zero_points, load_term, K, 8)
#else
#define src_zeros8(...) ((term8)0)
#endif
#if HAS_src_scales
RAGGED_LOADER(src_factors8, term, src_scales, load_factor, K, 8)
#else
#define src_factors8(...) ((term8)1)
#endif
#if HAS_weights_zero_points
RAGGED_LOADER(weights_zeros8, term, weights_zero_points, load_term, N, PANEL)
#else
#define weights_zeros8(...) ((term8)0)
#endif
#if HAS_weights_scales
RAGGED_LOADER(weights_factors8, term, weights_scales, load_factor, N, PANEL)
#else
#define weights_factors8(...) ((term8)1)
#endif

// 4-bit integers are read as unsigned codes: each is the weight plus NIBBLE_BIAS.
#define NIBBLE_BIAS (weights_type == TYPE_s4 ? 8 : 0)
#define UNSIGNED_CODES(word) ((word) ^ NIBBLE_BIAS * 0x11111111u)

// Eight weights that lie side by side, along either axis.
#if weights_type == TYPE_u4 || weights_type == TYPE_s4
typedef uint unaligned_word __attribute__((aligned(1)));
INLINE term8 spread_nibbles(uint word) {
    const int8 codes = as_int8((uint8)word >> (uint8)(0, 4, 8, 12, 16, 20, 24, 28) & 15);
    return convert_term8(codes - NIBBLE_BIAS);
}
#define adjacent_weights8(offset) \
    spread_nibbles(UNSIGNED_CODES(*(global const unaligned_word*)(weights_ptr + ((offset) >> 1))))
#elif weights_bits == 4
#define adjacent_weights8(offset) decode_term8(weights, get_nibbles8(weights_ptr + ((offset) >> 1)))
#else
#define adjacent_weights8(offset) decode_term8(weights, vload8(0, weights_ptr + (offset)))
#endif

#if NIBBLE_WORDS
// Lane c holds rows k..k+7 of column n + c, lowest nibble first. The words of a panel's 32
// columns lie side by side, and those of the next 8 rows follow.
typedef uint8 unaligned_words __attribute__((aligned(1)));
#define nibble_words(bytes) UNSIGNED_CODES(*(global const unaligned_words*)(bytes))
#define nibble_bytes(b, k, n) (weights_ptr + (weights_offset(b, k, n) >> 1))
#define nibble_row(words, j) convert_term8(as_int8((words) >> 4 * (j) & 15) - NIBBLE_BIAS)
#endif

typedef struct {
    idx b, m, n;
    int rows, columns;
} Tile;

// A cache line between rows keeps them from falling into one set of the cache.
typedef union {
    term at[DEPTH + 16];
    term8 vectors[DEPTH / 8];
} SrcRow;
typedef term8 SumsRow[MAX_N / 8 + 2];

INLINE Tile own_tile(PARAMS) {
    const idx m = get_global_id(1) * TILE_M, n = get_global_id(0) * TILE_N;
    return (Tile){get_global_id(2), m, n, SMALLER(TILE_M, M - m), SMALLER(TILE_N, N - n)};
}

// Whole strips of rows and whole panels are computed; what lies outside dst is never stored.
INLINE void clear_sums(SumsRow* sums, Tile tile, int padded_rows) {
    ROLLED for (int m = 0; m < padded_rows; m++)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, PANEL) * VECTORS; v++) sums[m][v] = 0;
}

// Where the run of rows that shares row k's scales and zero points ends.
INLINE idx piece_end(idx k, idx limit) {
#if PIECE
    return SMALLER(k - k % PIECE + (long)PIECE, limit);
#else
    return limit;
#endif
}

INLINE void pack_src(PARAMS, SrcRow* block, Tile tile, int padded_rows, idx start, int depth) {
#define EACH_ROW ROLLED for (int m = 0; m < tile.rows; m++)
#define EACH_VECTOR ROLLED for (int v = 0; v < CEIL_DIV(depth, 8); v++)
#if SRC_BY_COLUMNS
    EACH_VECTOR EACH_ROW {
#else
    EACH_ROW EACH_VECTOR {
#endif
        const idx row = tile.m + m, k = start + 8 * v;
        block[m].vectors[v] = (src8(ARGS, tile.b, row, k) - src_zeros8(ARGS, tile.b, row, k)) *
                              src_factors8(ARGS, tile.b, row, k);
    }
    ROLLED for (int m = tile.rows; m < padded_rows; m++) EACH_VECTOR block[m].vectors[v] = 0;
}

#if INTEGER_TERMS && !EXACT_SUMS
RAGGED_LOADER(final_scales8, float, weights_scales, load_real, N, PANEL)
#endif

INLINE void store_sums(PARAMS, SumsRow* sums, Tile tile) {
    ROLLED for (int row = 0; row < tile.rows; row++)
        ROLLED for (int v = 0; v < CEIL_DIV(tile.columns, 8); v++) {
            const idx b = tile.b, m = tile.m + row, n = tile.n + 8 * v;
            term8 sum = sums[row][v];
#if EXACT_SUMS
            if (n + 8 <= N)
                dst_put8(b, m, n, sum);
            else
                ROLLED for (idx c = n; c < N; c++, sum = sum.s12345670)
                    dst_put(dst_offset(b, m, c), sum.s0);
#elif INTEGER_TERMS
            const float8 scaled = convert_float8(sum) * src_scales_load(b, m, 0);
            store_result_upto8(ARGS, scaled * final_scales8(ARGS, b, 0, n), b, m, n);
#else
            store_result_upto8(ARGS, sum, b, m, n);
#endif
        }
}
