// Turns a lane's codes into a fragment of B: less the zero point with FOLDS_ZERO_POINTS, and times
// the scale with SCALING == PER_WEIGHT.

#define IS_SIGNED (weights_type == TYPE_s4 || weights_type == TYPE_s8)
#define IS_INTEGER (IS_SIGNED || weights_type == TYPE_u4 || weights_type == TYPE_u8)
// Flipping this bit adds it to a signed code, which is then unsigned.
#define SIGN (IS_SIGNED ? 1 << (weights_bits - 1) : 0)
#define IN_EACH_FIELD(x) ((uint)(x) * (FIELDS == 2 ? 0x00010001u : 0x01010101u))

// One column's, for a group of K.
typedef struct { SUM zero; float scale; } Parameters;

INLINE Parameters load_parameters(PARAMS, Work at, int j, idx k) {
#if SUMS_INTEGERS
    const SUM zero = weights_zero_points_load_int(at.b, k, COLUMN(at, j));
#else
    const SUM zero = weights_zero_points_load(at.b, k, COLUMN(at, j));
#endif
    return (Parameters){zero, weights_scales_load(at.b, k, COLUMN(at, j))};
}

// Where a word has the code for field j of its register r.
#define SHIFT(r, j) ((IS_INTERLEAVED ? (j) * REGISTERS + (r) : (r) * FIELDS + (j)) * weights_bits)

// The codes of register r, each at the bottom of its field.
INLINE uint spread(uint word, int r) {
    if (IS_INTERLEAVED) return word >> SHIFT(r, 0) & IN_EACH_FIELD(CODE_MASK);
    uint fields = 0;
    UNROLLED for (int j = 0; j < FIELDS; j++) fields |= (word >> SHIFT(r, j) & CODE_MASK) << j * OPERAND_BITS;
    return fields;
}

#if SUMS_INTEGERS
INLINE uint decode_register(uint word, int r, Parameters column) {
    if (!(IS_SIGNED | FOLDS_ZERO_POINTS)) return spread(word, r);
    // With 128 added to each byte, none borrows from the next.
    const uint offsets = IN_EACH_FIELD(128 - SIGN - (FOLDS_ZERO_POINTS ? column.zero : 0));
    return ((spread(word, r) ^ IN_EACH_FIELD(SIGN)) + offsets) ^ IN_EACH_FIELD(128);
}
#else
// A code stays where it is, under an exponent that makes its lowest bit count 1.
INLINE float integer_less(uint word, int shift, float zero) {
    if (shift >= 16) word >>= 16, shift -= 16;
    const float power = 1 << (23 - shift), offset = power + SIGN;
    const float x = as_float((word & CODE_MASK << shift) ^ (as_uint(power) | SIGN << shift));
    return SUBTRACTS_EXACTLY ? x - (offset + zero) : x - offset - zero;
}

// Small floats become f16 by moving their fields, two at a time, and by a power of two.
INLINE float2 float_pair(uint fields) {
#if weights_type == TYPE_bf16
    return as_float2((uint2)(fields << 16, fields & 0xffff0000));
#elif weights_type == TYPE_f4_e2m1
    const uint moved = (fields & IN_EACH_FIELD(7)) << 9 | (fields & IN_EACH_FIELD(8)) << 12;
    return convert_float2(as_half2(moved)) * 0x1p14f;
#elif weights_type == TYPE_f8_e4m3
    const uint magnitudes = fields & IN_EACH_FIELD(127), nans = (magnitudes + IN_EACH_FIELD(1)) & IN_EACH_FIELD(128);
    return convert_float2(as_half2((magnitudes | nans) << 7 | (fields ^ magnitudes) << 8)) * 0x1p8f;
#else
    return convert_float2(as_half2(fields << (16 - weights_bits)));
#endif
}

INLINE uint decode_register(uint word, int r, Parameters column) {
#if IS_INTEGER
    float2 pair = (float2)(integer_less(word, SHIFT(r, 0), column.zero), integer_less(word, SHIFT(r, 1), column.zero));
#else
    float2 pair = float_pair(spread(word, r)) - column.zero;
#endif
    if (SCALING == PER_WEIGHT) pair *= column.scale;
    return rounded_pair(pair.x, pair.y);
}
#endif

// Fragment d of a step.
INLINE FragmentB decode(Codes codes[VECTORS][COLUMN_FRAGMENTS], int d, int j, Parameters column) {
#if DECODES
    FragmentB b;
    UNROLLED for (int i = 0; i < 8; i++) {
        const int word = (8 * d + i) / REGISTERS;
        b[i] = decode_register(codes[word / VECTOR_WORDS][j][word % VECTOR_WORDS], i % REGISTERS, column);
    }
    return b;
#else
    return codes[d][j];
#endif
}
