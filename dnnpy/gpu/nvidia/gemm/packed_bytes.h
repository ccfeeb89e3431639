// Packed 4-bit weights (packed.h) as 8-bit integers, for 8-bit tokens. The tensor cores sum one group
// along K exactly, and its scales apply to those sums.

// A signed weight with no zero point stays in the high half of its byte, 16 times too large.
#define IN_HIGH_HALF (IS_SIGNED && !HAS_weights_zero_points)
#define byte_scale(scale) ((scale) * (IN_HIGH_HALF ? 0x1p-4f : 1))
#define BYTES(byte) ((uint)(byte) * 0x01010101u)

// Adding it to four codes carries into no neighbour, and leaves weight - zero + 128.
#define byte_bias(zero) BYTES(128 - 8 * IS_SIGNED - (int)(zero))

// Four neighbours along K, from two words of a cell. Their column is 2 * `pair` + `is_odd`.
INLINE uint unpack_bytes(uint2 words, int pair, bool is_odd, uint bias) {
    const uint both = permute(words.x, words.y, pair ? 0x7531 : 0x6420);
    if (IN_HIGH_HALF) return (is_odd ? both : both << 4) & BYTES(0xf0);
    const uint codes = mask_and_flip(is_odd ? both >> 4 : both, BYTES(15), BYTES(8 * IS_SIGNED));
    return HAS_weights_zero_points ? codes + bias ^ BYTES(0x80) : codes;
}

// The A operand for a pair of columns, from the four words that this lane has of a unit.
INLINE uint4 byte_fragment(uint4 words, int pair, uint2 bias) {
    return (uint4)(unpack_bytes(words.lo, pair, false, bias.x), unpack_bytes(words.lo, pair, true, bias.y),
                   unpack_bytes(words.hi, pair, false, bias.x), unpack_bytes(words.hi, pair, true, bias.y));
}

// Of the token, if it changes along K.
#define token_scale(b, m, k) (SCALES_SRC ? 1.0f : src_scales_load(b, min(m, M - 1), min(k, K - 1)))
