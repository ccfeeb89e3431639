// Packed 4-bit and 8-bit weights, and how they become pairs of 16-bit floats.
//
// A strip is 32 columns over all of K; a unit is 32 rows of a strip. A unit of 4-bit weights is
// one block of 512 bytes, in 32 cells of 16 bytes:
//
//     cell 4g + t:   columns 4g .. 4g+3,  k = 8t .. 8t+7
//     its word p:    k = 8t + 2p in the low half, k + 1 in the high half, column 4g + r in nibble r
//
// A unit of 8-bit weights is two such blocks, for r = 0, 1 and for r = 2, 3.
//
// The weights are the A operand of the tensor cores, so the tokens may be few. Since a word holds
// one pair of k, words can go to lanes in two ways. A lane that loads a whole cell has 8 neighbours
// along K, to match one 16-byte load of activations; ldmatrix deals the same cell out to four lanes,
// in the order that wgmma demands. That is why one copy of the weights serves every M.
//
//   FOLDS_ZERO     the zero point has the weights' type, so that subtracting it is exact and free
//   SCALE_GROUPS   the runs of K in a step of UNITS units over which no parameter changes
//   X_BYTES        the low and the high bytes of a codebook's 16 entries, rounded to 16 bits

#include "gpu/nvidia/ptx.h"

#define BLOCKS (weights_bits / 4)
#define IS_SIGNED (weights_type == TYPE_s4 || weights_type == TYPE_s8)
#define TWICE(half_word) ((uint)(half_word) * 0x10001u)

#if BYTE_TOKENS
#include "gpu/nvidia/gemm/packed_bytes.h"
#else
// An integer written into the mantissa of 1024 (f16) or 128 (bf16) is that much above it. This is
// the pair that, added to such a pair of column r, leaves weight - zero.
INLINE uint zero_bias(int zero, int r) {
#if weights_bits == 8 && IS_BF16
    const float bias = (IS_SIGNED ? 0 : 128) - zero;
    return make_pair(bias, bias);
#else
    const uint code = zero + (IS_SIGNED << (weights_bits - 1));
    if (IS_BF16) return TWICE(0xc300) + TWICE(code);
    return weights_bits == 4 && r % 2 ? TWICE(0xd400) + TWICE(code * 16) : TWICE(0xe400) + TWICE(code);
#endif
}

#if HAS_weights_codebook
// One look-up serves columns r and r ^ 1, which the compiler sees.
INLINE uint look_up(uint word, int r) {
    const uint codes = permute(word, 0, 0x3120);
    const uint entries = (codes & TWICE(0x7777)) >> r / 2 * 16;
    const uint halves = mask_and_flip(codes >> 1, TWICE(0x4444), TWICE(0x3210)) >> r / 2 * 16;
    // A constant would be moved to a register anew for each use. The assembler cannot know this 1.
    const uint one = min((uint)get_local_id(0) + 1, (uint)get_num_groups(1));
#define PLANE(table) permute(permute(table.x * one, table.y, entries), permute(table.z * one, table.w, entries), halves)
    return permute(PLANE((LOW_BYTES)), PLANE((HIGH_BYTES)), r % 2 ? 0x7351 : 0x6240);
}
#endif

#define NIBBLE_BIAS TWICE(IS_BF16 ? 0x4300 : 0x6400)
#define biased_nibbles(word, r) mask_and_flip((word) >> 4 * (r), TWICE(15), NIBBLE_BIAS + TWICE(8 * IS_SIGNED))

// The fields of fp4, moved to their places in a 16-bit float, are its value over 2^126 (bf16) or 2^14.
INLINE uint shrunken_fp4(uint word, int r) {
#if IS_BF16
    // Two columns' signs and magnitudes fit side by side, four bits apart.
    const uint both = r < 2 ? select_bits(word << 2, word << 8, TWICE(0x8800)) : select_bits(word >> 6, word, TWICE(0x8800));
    return (r % 2 ? both : both << 4) & TWICE(0x81c0);
#else
    word <<= 12 - 4 * r;
    return mask_and_flip(word, TWICE(0x8000), word >> 3 & TWICE(0x0e00));
#endif
}

#define CONVERTS_WEIGHTS (weights_type == TYPE_f8_e4m3 && CONVERTS_FP8)
#if CONVERTS_WEIGHTS
#define widened(first, last, r) widen_e4m3(permute((r) < 2 ? first : last, 0, 0x3120) >> (r) % 2 * 16)
#endif

// Column r of one pair of k: exactly, but for a codebook's rounding. `first` and `last` are the
// words from the unit's blocks.
INLINE uint unpack(uint first, uint last, int r, uint bias) {
#if HAS_weights_codebook
    return look_up(first, r);
#elif CONVERTS_WEIGHTS && !IS_BF16
    return widened(first, last, r);
#elif weights_type == TYPE_f8_e5m2 && !IS_BF16
    return (r < 2 ? first : last) << (r % 2 ? 0 : 8) & TWICE(0xff00);
#elif weights_type == TYPE_f8_e4m3 || weights_type == TYPE_f8_e5m2
    // As for fp4 below. The codes of inf and NaN carry into bit 7, which then fills the exponent.
    const bool is_e4m3 = weights_type == TYPE_f8_e4m3;
    const uint word = (r < 2 ? first : last) << (r % 2 ? 0 : 8), magnitude = word >> 8 & TWICE(0x7f);
    const uint carry = magnitude + TWICE(is_e4m3 ? 1 : 4) & TWICE(0x80);
    const uint fields = IS_BF16 ? magnitude * (is_e4m3 ? 16 : 32) + carry * (is_e4m3 ? 0xf0 : 0xe0)
                                : (magnitude + carry) * 128;
    return pair_mul(mask_and_flip(word, TWICE(0x8000), fields), TWICE(!IS_BF16 ? 0x5c00 : is_e4m3 ? 0x7b80 : 0x7780));
#elif weights_type == TYPE_f4_e2m1
    return pair_mul(shrunken_fp4(first, r), TWICE(IS_BF16 ? 0x7e80 : 0x7400));
#elif weights_bits == 4 && IS_BF16
    return pair_add(biased_nibbles(first, r), bias);
#elif weights_bits == 4
    // An odd column stays where it is, 16 times too large, which saves a shift.
    const int shift = r % 2 * 4;
    const uint flip = TWICE(0x6400 + (8 * IS_SIGNED << shift));
    const uint pair = mask_and_flip(first >> r / 2 * 8, TWICE(15 << shift), flip);
    return pair_fma(pair, r % 2 ? TWICE(0x2c00) : PAIR_ONE, bias);
#elif IS_BF16
    // bf16 has room for 7 bits; the eighth chooses between -128 and -256.
    const uint word = (r < 2 ? first : last) >> r % 2 * 8;
    const uint pair = pair_add(mask_and_flip(word, TWICE(0x7f), TWICE(0x4300)),
                               mask_and_flip(word, TWICE(0x80), TWICE(IS_SIGNED ? 0xc300 : 0xc380)));
    return IS_SIGNED && !FOLDS_ZERO ? pair : pair_add(pair, bias);
#else
    const uint word = (r < 2 ? first : last) >> r % 2 * 8;
    return pair_add(mask_and_flip(word, TWICE(0xff), TWICE(0x6400 + 128 * IS_SIGNED)), bias);
#endif
}

INLINE float2 unpack_floats(uint first, uint last, int r) {
#if CONVERTS_WEIGHTS
    const uint pair = widened(first, last, r);
    return (float2)(decode_f16(pair), decode_f16(pair >> 16));
#else
    return split_pair(unpack(first, last, r, zero_bias(0, r)));
#endif
}
#endif
