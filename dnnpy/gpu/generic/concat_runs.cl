// Concat for CPUs: a work-item fills a tile of dst that fits the first-level cache.
//
// It cuts the tile's positions into runs that are contiguous in dst and in one source, and copies
// each run in all of its rows. The length then repeats, so the branches on it are predicted.
//
//                 TILE_COLUMNS
//               +-----+-------------+---+
//     TILE_ROWS | run |     run     | 0 |
//               +-----+-------------+---+

#include "gpu/include/lines.h"

// Moves `count` bytes as whole `type`s, the last of which may overlap the one before.
#define MOVE_AS(type)                                                              \
    if (count >= sizeof(type)) {                                                   \
        typedef type Unaligned __attribute__((aligned(1)));                        \
        const size_t last = count - sizeof(type);                                  \
        for (size_t at = 0; at < last; at += sizeof(type))                         \
            *(global Unaligned*)(to + at) = *(global const Unaligned*)(from + at); \
        *(global Unaligned*)(to + last) = *(global const Unaligned*)(from + last); \
        return;                                                                    \
    }

INLINE void copy_bytes(global uchar* to, global const uchar* from, size_t count) {
    MOVE_AS(uint8) MOVE_AS(uint4) MOVE_AS(ulong) MOVE_AS(uint) MOVE_AS(ushort)
    *to = *from;
}

INLINE void copy_run(PARAMS, const Piece piece, global dst_t* to, offset_t offset, int count) {
    global const piece_t* const from = piece_ptr(piece) + offset;
#if COPIES_BITS
    copy_bytes((global uchar*)to, (global const uchar*)from, count * sizeof(dst_t));
#else
    int i = 0;
    for (; i + 8 <= count; i += 8) vstore8(converted8(piece, vload8(0, from + i)), 0, to + i);
    for (; i < count; i++) to[i] = converted(piece, from[i]);
#endif
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void concat_runs(PARAMS) {
    DECLARE_INDICES(get_global_id(0))
    const int rows = min((offset_t)TILE_ROWS, (offset_t)ROWS_LEFT);
    offset_t position = SEGMENT_START + column * TILE_COLUMNS;
    const offset_t end = min(position + TILE_COLUMNS, SEGMENT_END), data_end = min(end, END);
    while (position < data_end) {
        const Piece piece = piece_at(ARGS, position);
        int count = min(data_end, piece.end) - position;
#if SRC_BLOCK
        count = min(count, (int)(SRC_BLOCK - (position - piece.start) % SRC_BLOCK));
#endif
        global dst_t* const to = dst_ptr + dst_at(position);
        const offset_t from = src_at(position);
        for (int row = 0; row < rows; row++)
            copy_run(ARGS, piece, to + row * DST_ROW_STEP, from + row * SRC_ROW_STEP, count);
        position += count;
    }
    for (; position < end; position++)
        for (int row = 0; row < rows; row++) dst_ptr[dst_at(position) + row * DST_ROW_STEP] = 0;
}
