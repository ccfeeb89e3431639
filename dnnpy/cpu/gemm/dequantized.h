// gemm_blocked's operands as dequantized f32 values, or as integers less their zero points.
//
//   SHORT_PAIRS   those integers fit in 16 bits

typedef SrcRow BlockRow;
typedef operands Slice[DEPTH][WIDTH];
#if IN_PLACE
typedef struct { Bytes stored; } Panel;
#define multiplicand(k, v) adjacent_floats(TYPE_f32, panel->stored + 4 * (PANEL * (long)(k) + LANES * (v)))
#else
typedef struct { Slice slices[VECTORS / WIDTH]; } Panel;
#define multiplicand(k, v) panel->slices[left / WIDTH][k][v]

#if WEIGHTS_BY_COLUMNS
// Fills the panel with the weights as they are stored. Columns beyond the last repeat it.
INLINE void transpose_panel(PARAMS, Panel* panel, idx b, idx start, idx stop, idx first_column) {
    ROLLED EACH_VECTOR_OF_PANEL {
        const idx n = first_column + LANES * v;
        idx k = start;
        ROLLED for (; k + LANES <= stop && n < N; k += LANES) {
            operands square[LANES];
            UNROLLED for (int c = 0; c < LANES; c++) {
                const idx column = N % LANES ? SMALLER(n + c, N - 1) : n + c;
                square[c] = adjacent_weights(weights_offset(b, k, column));
            }
            transpose(square);
            UNROLLED for (int j = 0; j < LANES; j++) PANEL_AT(k - start + j, v) = square[j];
        }
        ROLLED for (; k < stop; k++)
            PANEL_AT(k - start, v) = RAGGED_K || K % LANES != 0 ? stored_weights(ARGS, b, k, n) : 0;
    }
}
#endif

INLINE void fill_panel(PARAMS, Panel* panel, idx b, idx start, idx stop, idx n) {
#if WEIGHTS_BY_COLUMNS
    transpose_panel(ARGS, panel, b, start, stop, n);
    if (!HAS_weights_zero_points && !HAS_weights_scales && !HAS_weights_mins) return;
#endif
    ROLLED for (idx k = start; k < stop;) {
        Parameters parameters[VECTORS];
        ROLLED EACH_VECTOR_OF_PANEL parameters[v] = parameters_at(ARGS, b, k, n + LANES * v);
        const idx end = k_group_end(k, stop);
#if NIBBLE_WORDS
        ROLLED for (; k < end; k += 8)
            ROLLED EACH_VECTOR_OF_PANEL {
                const uints words = nibble_words(b, k, n + LANES * v);
                UNROLLED for (int j = 0; j < 8; j++)
                    PANEL_AT(k - start + j, v) = dequantized(nibble_row(words, j), parameters[v]);
            }
#else
        ROLLED for (; k < end; k++)
            UNROLLED EACH_VECTOR_OF_PANEL {
                const operands stored = WEIGHTS_BY_COLUMNS ? PANEL_AT(k - start, v)
                                                           : stored_weights(ARGS, b, k, n + LANES * v);
                PANEL_AT(k - start, v) = dequantized(stored, parameters[v]);
            }
#endif
    }
}
#endif

#if SHORT_PAIRS
// Two neighbours along K share a 32-bit lane, which x86 multiplies and adds in one instruction.
#define STEPS(depth) CEIL_DIV(depth, 2)

INLINE void pair_src(SrcRow* src, int rows, int depth) {
    ROLLED for (int m = 0; m < rows; m++)
        ROLLED for (int v = 0; v < CEIL_DIV(depth, LANES); v++)
            src[m].narrowed[v] = convert_to(WIDE(short), src[m].vectors[v]);
}

INLINE void pair_panel(Panel* panel, int depth) {
    ROLLED for (int k = 0; k < depth; k += 2)
        UNROLLED EACH_VECTOR_OF_PANEL {
            const ints next = k + 1 == depth ? 0 : PANEL_AT(k + 1, v);
            PANEL_AT(k / 2, v) = (PANEL_AT(k, v) & 0xffff) | next << 16;
        }
}

INLINE ints product(int x, ints weights) {
    const shorts left = bits_as(shorts, (ints)x), right = bits_as(shorts, weights);
    // PoCL's compiler does not recognize the portable form.
#if LANES == 16 && defined(__AVX512BW__)
    return __builtin_ia32_pmaddwd512(left, right);
#elif LANES == 8 && defined(__AVX2__)
    return __builtin_ia32_pmaddwd256(left, right);
#else
    typedef int widened __attribute__((ext_vector_type(2 * LANES)));
    const widened both = convert_to(widened, left) * convert_to(widened, right);
    return both.even + both.odd;
#endif
}
#else
#define STEPS(depth) (depth)
#define pair_src(src, rows, depth)
#define pair_panel(panel, depth)
#define product(x, weights) ((x) * (weights))
#endif

// Both operands are cleared there, since an earlier group may hold a NaN.
#define EACH_K_BEFORE_GROUP(b) ROLLED for (int k = 0; RAGGED_K && start + k < k_start(b); k++)

INLINE void prepare_src(PARAMS, BlockRow* block, Tile tile, int padded_rows, idx start, int depth) {
    pack_src(ARGS, block, tile, padded_rows, start, depth);
    EACH_K_BEFORE_GROUP(tile.b) ROLLED for (int m = 0; m < tile.rows; m++) block[m].at[k] = 0;
    pair_src(block, padded_rows, depth);
}

INLINE void prepare_panel(PARAMS, Panel* panel, idx b, idx start, int depth, idx n) {
#if IN_PLACE
    panel->stored = address_of(weights, weights_offset(b, start, n));
#else
    fill_panel(ARGS, panel, b, start, start + depth, n);
    EACH_K_BEFORE_GROUP(b) ROLLED EACH_VECTOR_OF_PANEL PANEL_AT(k, v) = 0;
    pair_panel(panel, depth);
#endif
}

INLINE void multiply(PARAMS, SumsRow* sums, int vector, const BlockRow* src, Panel* panel, int left, int depth, Ahead ahead) {
    operands partial[HEIGHT][WIDTH];
    EACH_REGISTER {
        partial[m][v] = 0;
        prefetch_to_level(&sums[m].vectors[vector + v], 1);
    }
    // If other kinds of steps are unrolled, the compiler reorders them and spills registers.
#if LANES == 8 && !INTEGER_OPERANDS && defined(__SPIR__)
#pragma unroll 4
#else
#pragma unroll 1
#endif
    for (int k = 0; k < STEPS(depth); k++) {
        request_rows(&ahead, SHORT_PAIRS ? 2 : 1);
        EACH_REGISTER partial[m][v] += product(src[m].at[k], multiplicand(k, v));
    }
    EACH_REGISTER sums[m].vectors[vector + v] += partial[m][v];
}
