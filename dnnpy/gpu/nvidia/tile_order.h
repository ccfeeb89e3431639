// Which tile of dst, and which part of K, a piece of work is.
//
// Tiles are TILE_M x TILE_N, numbered down bands of BAND tile rows, so that those in progress share
// operands in L2. Where tiles are too few, each is SPLITS pieces of work, over parts of K.
// The CLUSTER work-groups of a cluster take tiles above one another.

#define TILES_M CEIL_DIV(M, TILE_M * CLUSTER)
#define TILES_N CEIL_DIV(N, TILE_N)
#define WORK_COUNT (BATCH * TILES_M * TILES_N * SPLITS * CLUSTER)
#define K_STEPS CEIL_DIV(K, TILE_K)
#define BAND (2048 / TILE_M / CLUSTER)

typedef struct {
    int b, m, n;
    int first_step, end_step;
    int tile, split;
} Work;

INLINE Work find_work(PARAMS, uint index) {
    Work work;
    const uint member = index % CLUSTER, tile = index / CLUSTER / SPLITS;
    work.split = index / CLUSTER - tile * SPLITS;
    work.tile = tile * CLUSTER + member;
    work.b = BATCH == 1 ? 0 : tile / (TILES_M * TILES_N);
    const uint in_matrix = tile - work.b * (TILES_M * TILES_N);
    const uint top = in_matrix / (BAND * TILES_N) * BAND, in_band = in_matrix % (BAND * TILES_N);
    const uint height = min((uint)BAND, TILES_M - top);
    work.m = ((top + in_band % height) * CLUSTER + member) * TILE_M;
    work.n = in_band / height * TILE_N;
    work.first_step = (uint)(K_STEPS * work.split) / SPLITS;
    work.end_step = (uint)(K_STEPS * (work.split + 1)) / SPLITS;
    return work;
}
