// Concat for CPUs: a work-item fills a tile of dst that fits the first-level cache.
//
// It cuts the tile's positions into runs that are contiguous in dst and in one source, and copies
// each run in all of its rows. The length then repeats, so it chooses the loop only once.
//
//                 TILE_COLUMNS
//               +-----+-------------+---+
//     TILE_ROWS | run |     run     | 0 |
//               +-----+-------------+---+

#include "_codegen/include/lines.h"

#define EACH_ROW for (int row = 0; row < rows; row++, to += DST_ROW_STEP, from += SRC_ROW_STEP)

// Moves each row's `bytes` as whole `type`s, the last of which may overlap the one before. Only
// the widest type can be needed more than twice.
#define MOVE(at) \
    *(global Unaligned*)((global uchar*)to + (at)) = *(global const Unaligned*)((global const uchar*)from + (at))
#define MOVE_AS(type, repeats)                                                          \
    if (bytes >= sizeof(type)) {                                                        \
        typedef type Unaligned __attribute__((aligned(1)));                             \
        const size_t last = bytes - sizeof(type);                                       \
        if (last == 0) {                                                                \
            EACH_ROW MOVE(0);                                                           \
        } else if (repeats && last > sizeof(type)) {                                    \
            EACH_ROW {                                                                  \
                for (size_t at = 0; at < last; at += sizeof(type)) MOVE(at);            \
                MOVE(last);                                                             \
            }                                                                           \
        } else {                                                                        \
            EACH_ROW MOVE(0), MOVE(last);                                               \
        }                                                                               \
        return;                                                                         \
    }

INLINE void copy_run(PARAMS, const Source source, global dst_t* to, offset_t offset, int count, int rows) {
    global const source_t* from = source_ptr(source) + offset;
#if COPIES_BITS
    const size_t bytes = count * sizeof(dst_t);
    MOVE_AS(uint8, true) MOVE_AS(uint4, false) MOVE_AS(ulong, false) MOVE_AS(uint, false) MOVE_AS(ushort, false)
    EACH_ROW *to = *from;
#else
    EACH_ROW {
        int i = 0;
        for (; i + 8 <= count; i += 8) vstore8(converted8(source, vload8(0, from + i)), 0, to + i);
        for (; i < count; i++) to[i] = converted(source, from[i]);
    }
#endif
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void concat_runs(PARAMS) {
    DECLARE_INDICES(get_global_id(0))
    const int rows = min((offset_t)TILE_ROWS, (offset_t)ROWS_LEFT);
    offset_t position = SEGMENT_START + column * TILE_COLUMNS;
    const offset_t end = min(position + TILE_COLUMNS, SEGMENT_END), data_end = min(end, END);
    while (position < data_end) {
        const Source source = source_at(ARGS, position);
        int count = min(data_end, source.end) - position;
#if SRC_BLOCK
        count = min(count, (int)(SRC_BLOCK - (position - source.start) % SRC_BLOCK));
#endif
        copy_run(ARGS, source, dst_ptr + dst_at(position), src_at(position), count, rows);
        position += count;
    }
    for (; position < end; position++)
        for (int row = 0; row < rows; row++) dst_ptr[dst_at(position) + row * DST_ROW_STEP] = 0;
}
