// AMX's tile instructions, with twins in plain C. Tiles 0 to 3 hold 16 x 16 sums, tiles 4 and 5
// hold 16 rows of src, and tiles 6 and 7 hold 16 columns of the weights, both STEP_WORDS deep.
//
//   TILE_DOT   the instruction that multiplies, for these types
//   HEIGHT     rows of src that are multiplied at once: 32, or 16

#define TMM_ROWS(tile) ((tile) < 6 ? 16 : STEP_WORDS)
#define TMM_WORDS(tile) ((tile) / 2 == 2 ? STEP_WORDS : 16)

#if EMULATED
#define DECLARE_TILES union { Dots sums; ints words; int at[16]; } tiles[8][16]
#define configure_tiles()
#define release_tiles()
#define EACH_TMM_ROW(tile) ROLLED for (int r = 0; r < TMM_ROWS(tile); r++)
#define tile_zero(tile) EACH_TMM_ROW(tile) tiles[tile][r].words = 0
#define tile_load(tile, first, stride) \
    EACH_TMM_ROW(tile) ROLLED for (int c = 0; c < TMM_WORDS(tile); c++) \
        tiles[tile][r].at[c] = *(const int*)((size_t)(first) + r * (stride) + 4 * c)
#define tile_store(tile, first, stride) \
    EACH_TMM_ROW(tile) *(Dots*)((size_t)(first) + r * (stride)) = tiles[tile][r].sums
#define tile_dot(c, a, b) \
    EACH_TMM_ROW(c) ROLLED for (int k = 0; k < TMM_WORDS(a); k++) \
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
        config.row_bytes[tile] = 4 * TMM_WORDS(tile), config.rows[tile] = TMM_ROWS(tile);
    __asm__ volatile("ldtilecfg (%0)" :: "r"((ulong)&config) : "memory");
}
#endif

// dots = src x weights, over `words` along K. The rows of src lie `pitch` bytes apart.
INLINE void multiply_tiles(Dots dots[HEIGHT][2], const int* src, const long pitch,
                           const ints (*weights)[2], long words) {
    DECLARE_TILES;
    tile_zero(0);
    tile_zero(1);
#if HEIGHT == 32
    tile_zero(2);
    tile_zero(3);
#endif
    ROLLED for (long word = 0; word < words; word += STEP_WORDS) {
        tile_load(4, src + word, pitch);
        tile_load(6, &weights[word][0], sizeof(weights[0]));
        tile_dot(0, 4, 6);
        tile_load(7, &weights[word][1], sizeof(weights[0]));
        tile_dot(1, 4, 7);
#if HEIGHT == 32
        tile_load(5, src + word + 16 * pitch / 4, pitch);
        tile_dot(2, 5, 6);
        tile_dot(3, 5, 7);
#endif
    }
    tile_store(0, &dots[0][0], sizeof(dots[0]));
    tile_store(1, &dots[0][1], sizeof(dots[0]));
#if HEIGHT == 32
    tile_store(2, &dots[16][0], sizeof(dots[0]));
    tile_store(3, &dots[16][1], sizeof(dots[0]));
#endif
}
