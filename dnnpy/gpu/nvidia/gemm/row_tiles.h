// `find_row_tile` (_codegen/include/row_tiles.h) by a whole warp, which takes 32 groups at a time.

#include "_codegen/include/row_tiles.h"

#if HAS_offsets
// The sum over this lane and those below it.
INLINE int prefix_sum(int x, int lane) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const int below = from_lane(x, max(lane - step, 0));
        if (lane >= step) x += below;
    }
    return x;
}

INLINE uint lanes_where(bool condition) {
    uint lanes;
    __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, 0xffffffff; }"
                     : "=r"(lanes) : "r"((uint)condition));
    return lanes;
}

// Beyond the last tile, m = end = 0, and b is the number of tiles.
INLINE RowTile find_row_tile_by_warp(PARAMS, int tile, const int height) {
    const int lane = get_local_id(0) % 32;
    // Offsets that fall could give each group all the rows, and overflow the sums.
    const int most = INT_MAX / (CEIL_DIV(BATCH, 32) * 32);
    int passed = 0;
    _Pragma("unroll 4") for (int first = 0; first < BATCH; first += 32) {
        const int b = min(first + lane, BATCH - 1), start = group_start(b), end = group_end(b);
        const int tiles = first + lane < BATCH ? min(tiles_between(start, end, height), most) : 0;
        const int through = passed + prefix_sum(tiles, lane);
        const uint later = lanes_where(tile < through);
        if (later) {
            const int owner = 32 - popcount(later);
            const int m = start + (lane == owner ? (tile - through + tiles) * height : 0);
            return (RowTile){first + owner, from_lane(m, owner), from_lane(end, owner)};
        }
        passed = from_lane(through, 31);
    }
    return (RowTile){passed, 0, 0};
}
#endif
