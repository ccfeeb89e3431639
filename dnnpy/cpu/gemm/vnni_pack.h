// Packs both operands for dot-product instructions: PACKING neighbours along K share a 32-bit word.
// Values stay exact. Their scales, and integers' zero points, apply to the sums of each K_GROUP.
//
//   STEP_WORDS               words that are multiplied at a time; K is padded to them with zeros
//   SRC_BIAS, WEIGHTS_BIAS   added to integers, to give them the sign that the instruction takes
//   QUANTIZES_SRC            each group of a float src is rounded to s8, at a scale of its own
//   INTEGER_ZEROS            the weights have integer zero points; float ones go with the mins
//   X_within_bf16            bf16 holds the operand's values, so they need no rounding
//   IN_PLACE                 nibble words are decoded as they are multiplied, and not into the panel
//
// A nibble word gives two words of bytes, its even rows and its odd ones. src is ordered alike.

#include "cpu/gemm/dot_products.h"

#define WORDS (DEPTH / PACKING)
#define GROUPS (DEPTH / K_GROUP)
#define padded_words(depth) (CEIL_DIV(depth, PACKING * STEP_WORDS) * STEP_WORDS)
// A lone strip loads each group's parameters as it gets there, so that memory is never idle.
#define LOADS_AS_IT_GOES (IN_PLACE && MAX_M == HEIGHT && WIDTH == VECTORS)
#define HAS_SRC_ZEROS (PACKING == 4 && !QUANTIZES_SRC && (HAS_src_zero_points || SRC_BIAS))
#define HAS_WEIGHTS_ZEROS (PACKING == 4 && (INTEGER_ZEROS || WEIGHTS_BIAS))
#define HAS_SRC_SCALES (QUANTIZES_SRC || (HAS_src_scales && !INTEGER_OPERANDS))
#define HAS_WEIGHTS_SCALES (HAS_weights_scales && !INTEGER_OPERANDS)
#define HAS_OFFSETS (HAS_weights_mins || (PACKING == 4 && HAS_weights_zero_points && !INTEGER_ZEROS))

#if PACKING == 4
typedef ints values;
typedef WIDE(char) Narrowed;
LOADER(src_values, int, src, K, LANES)
LOADER(weights_values, int, weights, N, PANEL)
#define weights_along_k(b, k, n) adjacent_ints(weights_type, address_of(weights, weights_offset(b, k, n)))
#define narrowed(v) convert_to(Narrowed, v)
#define interleaved(v) ((v[0] & 255) | (v[1] & 255) << 8 | (v[2] & 255) << 16 | v[3] << 24)
#if INTEGER_ZEROS
LOADER(weights_integer_zeros, int, weights_zero_points, N, PANEL)
#else
#define weights_integer_zeros(params, b, k, n) ((ints)0)
#endif
#define weights_shift(b, k, n) ((ints)WEIGHTS_BIAS)
#define column_shift(b, k, n) WEIGHTS_BIAS

#else
typedef floats values;
typedef WIDE(short) Narrowed;
#define src_values(params, b, m, k) (stored_src(ARGS, b, m, k) - src_zeros(ARGS, b, m, k))
#define weights_values stored_weights
#define weights_along_k(b, k, n) adjacent_operands(weights, weights_offset(b, k, n))
#define weights_shift(b, k, n) (-weights_zeros(ARGS, b, k, n))
#define column_shift(b, k, n) (-weights_zero_points_load(b, k, n))
#define narrowed(v) narrowed_bf16(v, weights_within_bf16)
#define interleaved(v) paired(v[0], v[1], weights_within_bf16)
#endif
#define IS_SHIFTED (PACKING == 4 ? WEIGHTS_BIAS : HAS_weights_zero_points)

// The parameters also keep the rows from falling into one set of the cache.
typedef struct {
    union { int words[WORDS]; Narrowed vectors[DEPTH / LANES]; } CACHE_ALIGNED;
    float scales[GROUPS], scaled_totals[GROUPS];
    int totals[GROUPS], zeros[GROUPS];
} BlockRow;

typedef struct {
    floats scales[VECTORS], offsets[VECTORS];
    ints zeros[VECTORS], totals[VECTORS];
} GroupParameters;

typedef struct {
    ints slices[VECTORS / WIDTH][IN_PLACE ? 1 : WORDS][WIDTH];
    GroupParameters groups[GROUPS];
    Bytes nibbles;
    idx b, start, n;
} Panel;

#if LANES == 16
#define FOLDED(join, v) join(v.lo, v.hi)
#else
#define FOLDED(join, v) (v)
#endif
#define ACROSS_LANES(name, join)                           \
    INLINE int name(ints v) {                              \
        const int8 eight = FOLDED(join, v);                \
        const int4 four = join(eight.lo, eight.hi);        \
        const int2 two = join(four.lo, four.hi);           \
        return join(two.lo, two.hi);                       \
    }
#define PLUS(a, b) ((a) + (b))
ACROSS_LANES(sum_across, PLUS)
ACROSS_LANES(largest_across, LARGER)

#define EACH_VECTOR_OF_GROUP \
    _Pragma("unroll 4") for (idx k = first; k < end; k += LANES)

INLINE void pack_group(PARAMS, BlockRow* row, int group, idx b, idx m, idx first, idx end) {
    Narrowed* out = row->vectors + group * (K_GROUP / LANES);
#if PACKING == 2
    EACH_VECTOR_OF_GROUP *out++ = narrowed_bf16(src_values(ARGS, b, m, k), src_within_bf16);
    row->scales[group] = src_scales_load(b, m, first);
#else
#if QUANTIZES_SRC
    // As integers, the sizes of inf and NaN are the largest. Either makes the scale NaN.
    ints sizes = as_int(0x1p-100f);
    EACH_VECTOR_OF_GROUP {
        const ints size = bits_as(ints, src_vector(ARGS, b, m, k)) & INT_MAX;
        sizes = LARGER(size, sizes);
    }
    const float largest = as_float(largest_across(sizes)), inverse = 127 / largest;
    const float scale = largest * (1.0f / 127) + (largest - largest);
#else
    const float scale = src_scales_load(b, m, first);
    row->zeros[group] = src_zero_points_load_int(b, m, first) + SRC_BIAS;
#endif
    ints total = 0;
    EACH_VECTOR_OF_GROUP {
#if QUANTIZES_SRC
        ints codes = bits_as(ints, src_vector(ARGS, b, m, k) * inverse + 0x1.8p23f) - as_int(0x1.8p23f);
#else
        ints codes = src_values(ARGS, b, m, k) + SRC_BIAS;
        if (SRC_BIAS && K % LANES) codes &= LANE_NUMBERS < end - k;
#endif
        total += codes;
        const Narrowed bytes = narrowed(codes);
        *out++ = NIBBLE_WORDS ? BY_EIGHTS(char, bytes.s02461357, bytes.s8ace9bdf) : bytes;
    }
    row->scales[group] = scale;
    if (HAS_WEIGHTS_ZEROS || HAS_OFFSETS) row->totals[group] = sum_across(total);
    if (HAS_OFFSETS) row->scaled_totals[group] = scale * row->totals[group];
#endif
}

INLINE void prepare_src(PARAMS, BlockRow* block, Tile tile, int padded_rows, idx start, int depth) {
    const int whole = depth / K_GROUP;
    ROLLED for (int m = 0; m < tile.rows; m++) {
        const idx b = tile.b, row = tile.m + m;
        if (src_has_runs && !IN_PLACE)
            ROLLED for (int i = 0; i < depth; i += 512 / src_bits)
                prefetch_to_level(address_of(src, src_offset(b, row + 2, start) + i), 1);
        ROLLED for (int g = 0; g < whole; g++)
            pack_group(ARGS, block + m, g, b, row, start + g * K_GROUP, start + g * K_GROUP + K_GROUP);
        if (K % K_GROUP && whole * K_GROUP < depth)
            pack_group(ARGS, block + m, whole, b, row, start + whole * K_GROUP, start + depth);
        ROLLED for (int v = CEIL_DIV(depth, LANES); v * LANES < padded_words(depth) * PACKING; v++)
            block[m].vectors[v] = 0;
    }
    ROLLED for (int m = tile.rows; m < padded_rows; m++)
        ROLLED for (int v = 0; v < sizeof(BlockRow) / sizeof(ints); v++) ((ints*)(block + m))[v] = 0;
}

#if NIBBLE_WORDS
// The bytes of rows 0, 2, 4 and 6, or of the odd ones.
#define nibble_bytes(words, parity) \
    bits_as(ints, (words) >> 4 * (parity) & 0x0f0f0f0fu ^ SIGN_NIBBLE * 0x01010101u)

// Returns the first row that it leaves for `interleave_rows`.
INLINE idx unpack_nibbles(PARAMS, Panel* panel, idx b, idx start, idx stop, idx n) {
    ROLLED for (idx first = start; first < stop; first += K_GROUP)
        ROLLED EACH_VECTOR_OF_PANEL {
            const values shift = weights_shift(b, first, n + LANES * v);
            Bytes bytes = address_of(weights, weights_offset(b, first, n + LANES * v));
            ROLLED for (idx k = first; k < k_group_end(first, stop); k += 8, bytes += 4 * PANEL) {
                const uints words = read_words(bytes);
                const int word = (k - start) / PACKING;
#if PACKING == 4
                const uint kept = K % 8 && k + 8 > K ? ~(~0u << 4 * (K % 8)) : ~0u;
                UNROLLED for (int j = 0; j < 2; j++)
                    PANEL_AT(word + j, v) = nibble_bytes(words, j) & (int)((kept >> 4 * j & 0x01010101) * 15);
#else
                UNROLLED for (int j = 0; j < 4; j++) {
                    const floats pair[2] = {nibble_row(words, 2 * j) + shift, nibble_row(words, 2 * j + 1) + shift};
                    PANEL_AT(word + j, v) = interleaved(pair);
                }
#endif
            }
        }
    return start + CEIL_DIV(stop - start, 8) * 8;
}

#elif WEIGHTS_BY_COLUMNS
// The same for whole squares of words. Columns beyond the last repeat it.
INLINE idx transpose_words(PARAMS, Panel* panel, idx b, idx start, idx stop, idx n) {
    const int squares = (stop - start) / (LANES * PACKING);
    ROLLED EACH_VECTOR_OF_PANEL
        ROLLED for (int s = 0; s < squares; s++) {
            operands square[LANES];
            UNROLLED for (int c = 0; c < LANES; c++) {
                const idx column = N % PANEL ? SMALLER(n + LANES * v + c, N - 1) : n + LANES * v + c;
                union { Narrowed parts[PACKING]; operands words; } line;
                UNROLLED for (int j = 0; j < PACKING; j++) {
                    const idx k = start + (s * PACKING + j) * LANES;
                    const values stored = weights_along_k(b, k, column);
                    line.parts[j] = narrowed(IS_SHIFTED ? stored + column_shift(b, k, column) : stored);
                }
                square[c] = line.words;
            }
            transpose(square);
            UNROLLED for (int j = 0; j < LANES; j++) PANEL_AT(s * LANES + j, v) = bits_as(ints, square[j]);
        }
    return start + squares * LANES * PACKING;
}
#endif

INLINE void interleave_rows(PARAMS, Panel* panel, idx b, idx start, idx first, idx stop, idx n) {
    const bool flips = PACKING == 4 && WEIGHTS_BIAS == 128;  // That adds it to four bytes at once.
    ROLLED for (idx k = first; k < stop;) {
        values shifts[VECTORS];
        ROLLED EACH_VECTOR_OF_PANEL shifts[v] = weights_shift(b, k, n + LANES * v);
        ROLLED for (const idx end = k_group_end(k, stop); k < end; k += PACKING)
            UNROLLED EACH_VECTOR_OF_PANEL {
                values rows[PACKING];
                UNROLLED for (int j = 0; j < PACKING; j++) {
                    const bool exists = K % PACKING == 0 || k + j < K;
                    rows[j] = weights_values(ARGS, b, exists ? k + j : k, n + LANES * v);
                    if (IS_SHIFTED && !flips) rows[j] += shifts[v];
                    if (!exists) rows[j] = flips ? WEIGHTS_BIAS : 0;
                }
                PANEL_AT((k - start) / PACKING, v) = interleaved(rows) ^ (flips ? ~0x7f7f7f7f : 0);
            }
    }
}

INLINE void load_parameters(PARAMS, Panel* panel, int g, int depth) {
    const idx b = panel->b, k = panel->start + g * K_GROUP, first_column = panel->n;
    GroupParameters* group = panel->groups + g;
    UNROLLED EACH_VECTOR_OF_PANEL {
        const idx n = first_column + LANES * v;
#if !INTEGER_OPERANDS
        const floats scales = weights_scale_vector(ARGS, b, k, n);
        if (HAS_WEIGHTS_SCALES) group->scales[v] = scales;
        if (HAS_OFFSETS) group->offsets[v] = weights_min_vector(ARGS, b, k, n);
        if (HAS_OFFSETS && HAS_weights_zero_points && !INTEGER_ZEROS)
            group->offsets[v] -= weights_zeros(ARGS, b, k, n) * scales;
#endif
#if PACKING == 4
        const ints zeros = weights_integer_zeros(ARGS, b, k, n) + WEIGHTS_BIAS;
        if (INTEGER_ZEROS) group->zeros[v] = zeros;
        if (HAS_SRC_ZEROS) {
            Dots total = 0;
            _Pragma("unroll 4") for (int word = 0; word < CEIL_DIV(depth, 8) * 2; word++)
                total = add_dot(total, (ints)0x01010101, PANEL_AT(g * K_GROUP / 4 + word, v));
            group->totals[v] = widened(total) - depth * zeros;
        }
#endif
    }
    request_parameters(ARGS, b, k, first_column + PANEL);
}

INLINE void prepare_panel(PARAMS, Panel* panel, idx b, idx start, int depth, idx n) {
    panel->b = b, panel->start = start, panel->n = n;
#if IN_PLACE
    panel->nibbles = address_of(weights, weights_offset(b, start, n));
#else
    const idx stop = start + depth;
    int words = CEIL_DIV(depth, PACKING);
#if NIBBLE_WORDS
    words = (unpack_nibbles(ARGS, panel, b, start, stop, n) - start) / PACKING;
#elif WEIGHTS_BY_COLUMNS
    const idx left = transpose_words(ARGS, panel, b, start, stop, n);
    if (K % (LANES * PACKING)) interleave_rows(ARGS, panel, b, start, left, stop, n);
#else
    interleave_rows(ARGS, panel, b, start, start, stop, n);
#endif
    ROLLED for (; words < padded_words(depth); words++) UNROLLED EACH_VECTOR_OF_PANEL PANEL_AT(words, v) = 0;
#endif
    ROLLED for (int g = 0; !LOADS_AS_IT_GOES && g * K_GROUP < depth; g++)
        load_parameters(ARGS, panel, g, SMALLER(K_GROUP, depth - g * K_GROUP));
}
