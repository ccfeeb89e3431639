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
// FOLDS_ZERO: the zero point has the weights' type, so that subtracting it is exact and free.

#include "gpu/nvidia/ptx.h"

#define BLOCKS (weights_bits / 4)
#define IS_SIGNED (weights_type == TYPE_s4 || weights_type == TYPE_s8)
#define TWICE(half_word) ((uint)(half_word) * 0x10001u)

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

// Column r of one pair of k, exactly. `first` and `last` are the words from the unit's blocks.
INLINE uint unpack(uint first, uint last, int r, uint bias) {
#if weights_type == TYPE_f4_e2m1
    // Its fields, moved to their places in a 16-bit float, are the value over a power of two.
    const uint word = first << (12 - 4 * r);
    const uint magnitude = IS_BF16 ? word >> 6 & TWICE(0x01c0) : word >> 3 & TWICE(0x0e00);
    return pair_mul(mask_and_flip(word, TWICE(0x8000), magnitude), TWICE(IS_BF16 ? 0x7e80 : 0x7400));
#elif weights_bits == 4 && IS_BF16
    return pair_add(mask_and_flip(first >> 4 * r, TWICE(15), TWICE(0x4300 + 8 * IS_SIGNED)), bias);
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
