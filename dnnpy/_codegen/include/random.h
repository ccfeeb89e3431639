// Random draws for dropout and stochastic rounding: one per element, by its row-major index.

// Philox4x32-10.
INLINE uint philox(ulong seed, ulong offset, ulong index) {
    uint4 c = (uint4)((uint)offset, (uint)(offset >> 32), (uint)index & ~3u, (uint)(index >> 32));
    uint k0 = (uint)seed, k1 = (uint)(seed >> 32);
    for (int turn = 0; turn < 10; turn++, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
        const ulong a = 0xD2511F53UL * c.x, b = 0xCD9E8D57UL * c.z;
        c = (uint4)((uint)(b >> 32) ^ c.y ^ k0, (uint)b, (uint)(a >> 32) ^ c.w ^ k1, (uint)a);
    }
    return index & 2 ? (index & 1 ? c.w : c.z) : (index & 1 ? c.y : c.x);
}

// draw > p * (2^32 - 1), exactly, without doubles.
INLINE bool dropout_keeps(uint draw, float p) {
    const float scaled = p * 0x1p32f;
    const long whole = (long)scaled;
    return draw > whole - (p > 0 && scaled == (float)whole);
}

// Rounds to a multiple of `spacing`, away from zero with the probability that leaves no bias.
INLINE real round_stochastically(real x, real spacing, uint draw) {
    const real steps = fabs(x) / spacing, below = floor(steps);
    return copysign((below + ((draw >> 8) * 0x1p-24f < steps - below)) * spacing, x);
}

INLINE real round_float_stochastically(real x, int mantissa_bits, int min_exponent, real largest,
                                       uint draw) {
    if (!(fabs(x) < largest)) return x == x ? copysign(largest, x) : x;
    const int exponent = x == 0 ? min_exponent : max(ilogb(x), min_exponent);
    return round_stochastically(x, ldexp((real)1, exponent - mantissa_bits), draw);
}
