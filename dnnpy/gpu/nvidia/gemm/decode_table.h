// With PAIR_TABLE, decode.cl looks a codebook up in shared memory, as `look_up` (packed.h) keeps the logic unit
// busier than memory. A byte of two codes names a pair, of which each lane has a copy in its own bank.

#define TABLE_BYTES (PAIR_TABLE * 256 * 128)

#if PAIR_TABLE
// Returns the address of the lane's first pair.
INLINE uint fill_table(local uint4* table) {
    NO_UNROLL for (uint i = get_local_id(0); i < TABLE_BYTES / 16; i += SLICES * COLUMNS)
        table[i] = look_up(i / 8 % 16 | i / 128 << 16, 0);
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared_address(table) + get_local_id(0) % 32 * 4;
}

// As `unpack`. The table's address takes the place of the bias, which a codebook has no use for.
INLINE uint weight_pair(uint word, uint unused, int r, uint table) {
    const uint bytes = r % 2 ? select_bits(word << 12, word, 0xf0f00000) : select_bits(word, word >> 12, 0xf0f0);
    return *(local const uint*)(size_t)(permute(bytes, 0, 0x4440 + r % 2 * 2 + r / 2) * 128 + table);
}
#else
#define weight_pair unpack
#define fill_table(table) 0
#endif
