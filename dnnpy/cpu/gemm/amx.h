// AMX's tile instructions, with twins in plain C. Tiles 0 to 3 hold 16 x 16 sums, tiles 4 and 5
// hold 16 rows of src, and tiles 6 and 7 hold 16 columns of the weights, both STEP_WORDS deep.
//
//   TILE_DOT   the instruction that multiplies, for these types

#define TILE_ROWS(tile) ((tile) < 6 ? 16 : STEP_WORDS)
#define TILE_WORDS(tile) ((tile) / 2 == 2 ? STEP_WORDS : 16)

#if EMULATED
#define DECLARE_TILES union { Dots sums; ints words; int at[16]; } tiles[8][16]
#define configure_tiles()
#define release_tiles()
#define EACH_TILE_ROW(tile) ROLLED for (int r = 0; r < TILE_ROWS(tile); r++)
#define tile_zero(tile) EACH_TILE_ROW(tile) tiles[tile][r].words = 0
#define tile_load(tile, first, stride)                                        \
    EACH_TILE_ROW(tile) ROLLED for (int c = 0; c < TILE_WORDS(tile); c++)     \
        tiles[tile][r].at[c] = ((const int*)((const char*)(first) + r * (stride)))[c]
#define tile_store(tile, first, stride) \
    EACH_TILE_ROW(tile) *(Dots*)((char*)(first) + r * (stride)) = tiles[tile][r].sums
#define tile_dot(c, a, b)                                                \
    EACH_TILE_ROW(c) ROLLED for (int k = 0; k < TILE_WORDS(a); k++)      \
        tiles[c][r].sums = plain_dot(tiles[c][r].sums, (ints)tiles[a][r].at[k], tiles[b][k].words)

#else
#define DECLARE_TILES
#define tile_zero(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define tile_load(tile, first, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile :: "r"((ulong)(first)), "r"((ulong)(stride)) : "memory")
#define tile_store(tile, first, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" :: "r"((ulong)(first)), "r"((ulong)(stride)) : "memory")
#define tile_dot(c, a, b) __asm__ volatile(TILE_DOT " %%tmm" #b ", %%tmm" #a ", %%tmm" #c ::)
#define release_tiles() __asm__ volatile("tilerelease" ::)

INLINE void configure_tiles(void) {
    struct { uchar palette, reserved[15]; ushort row_bytes[16]; uchar rows[16]; } config = {1};
    UNROLLED for (int tile = 0; tile < 8; tile++)
        config.row_bytes[tile] = 4 * TILE_WORDS(tile), config.rows[tile] = TILE_ROWS(tile);
    __asm__ volatile("ldtilecfg (%0)" :: "r"((ulong)&config) : "memory");
}
#endif
