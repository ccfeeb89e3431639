// How a chunk of 64 columns lies in shared memory: as sums, or rounded to a 16-bit dst (tile_epilogue.h).
// Writes and reads both touch every bank once, if a half-warp writes four rows that are STAGED_ROWS_APART.

#define chunk_offset(row, column) ((row) * 256 ^ (column) * 4 ^ (row) / STAGED_ROWS_APART % 4 * 32 ^ (column) / 32 * 16)
#define rounded_offset(row, column) swizzled((row) * 128 + (column) * 2)
#define staged_offset(row, column, rounds) ((rounds) ? rounded_offset(row, column) : chunk_offset(row, column))

#if dst_bits == 16
INLINE uint2 rounded(sum_t4 four) { return as_uint4(dst_encode8(convert_float4(four).s01230123)).lo; }
#else
#define rounded(four) ((uint2)0)
#endif

INLINE void stage_two(local uchar* to, sum_t x, sum_t y, bool rounds) {
    if (rounds) *(local uint*)to = rounded((sum_t4)(x, y, x, y)).x;
    else *(local uint2*)to = (uint2)(as_uint(x), as_uint(y));
}

INLINE void stage_four(local uchar* to, sum_t4 four, bool rounds) {
    if (rounds) *(local uint2*)to = rounded(four);
    else *(local sum_t4*)to = four;
}
