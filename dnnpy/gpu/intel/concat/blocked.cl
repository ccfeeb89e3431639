// Concat along the features of nChw16c or nChw32c, by sub-group block reads and writes.
//
// A sub-group fills one feature block of dst at TILE_ROWS neighbouring spatial positions. Lane l
// holds feature l, and l + 16 in a block of 32, so the tile is one block write.
// A source that starts inside a block is realigned: two of its blocks are read, and shuffled.
//
//     source blocks   |. . . a b c ... m|n o p . . . ... .|      low, high
//     dst block             |a b c ... m n o p|                  shift = 3
//
// Features outside the source are masked: they keep the source before, or the padding's zero.
//   ALIGNED  whether every source starts on a block
//   COUNT    the elements that a lane holds: TILE_ROWS x PARTS; empty for 1

#include "gpu/intel/subgroups.h"
#include "_codegen/include/lines.h"

#define PARTS (DST_BLOCK / LANES)
#define ELEMENTS (TILE_ROWS * PARTS)
#define FOR_EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

typedef union { src_block whole; src_word words[ELEMENTS]; } SrcTile;
typedef union { dst_block whole; dst_t elements[ELEMENTS]; } DstTile;

INLINE source_t as_element(src_word word) {
    union { src_word word; source_t element; } both = {word};
    return both.element;
}

INLINE SrcTile read_block(const Source source, offset_t offset) {
    SrcTile tile;
    tile.whole = block_read(source_bits, COUNT, source_ptr(source) + offset);
    return tile;
}

// Part `part` of the two blocks side by side, at spatial position `row`.
INLINE uint part_of(const SrcTile low, const SrcTile high, int row, int part) {
    uint word = low.words[row * PARTS];
    FOR_EACH(p, 2 * PARTS) if (p == part) word = (p < PARTS ? low : high).words[row * PARTS + p % PARTS];
    return word;
}

SUBGROUP_KERNEL void concat_blocked(PARAMS) {
    const uoffset_t item = get_group_id(0) * get_num_sub_groups() + get_sub_group_id();
    if (item >= ITEMS) return;
    DECLARE_INDICES(item)
    const int lane = get_sub_group_local_id();
    const offset_t origin = SEGMENT_ORIGIN, from = SEGMENT_START, to = SEGMENT_END;

    DstTile tile;
    tile.whole = 0;
    for (offset_t position = from; position < min(to, END);) {
        const Source source = source_at(ARGS, position);
        const offset_t end = min(to, source.end);
        const offset_t first = position - source.start, last = end - 1 - source.start;
        const SrcTile low = read_block(source, SRC_ROW + first / DST_BLOCK * source.block_stride);
#if !ALIGNED
        // Where the wanted features lie in one block this is that block again, so both halves fit.
        const SrcTile high = read_block(source, SRC_ROW + last / DST_BLOCK * source.block_stride);
        const int shift = (origin - source.start) & (DST_BLOCK - 1);
#endif
        FOR_EACH(i, ELEMENTS) {
#if ALIGNED
            const src_word word = low.words[i];
#else
            const int row = i / PARTS, part = i % PARTS + shift / LANES;
            const src_word word = intel_sub_group_shuffle_down(
                part_of(low, high, row, part), part_of(low, high, row, part + 1), shift % LANES);
#endif
            const offset_t feature = origin + i % PARTS * LANES + lane;
            if (feature >= position && feature < end)
                tile.elements[i] = converted(source, as_element(word));
        }
        position = end;
    }

    global dst_t* const target = dst_ptr + dst_at(origin);
    if (to - from == DST_BLOCK) {
        block_write(dst_bits, COUNT, target, tile.whole);
        return;
    }
    // The rest of this block belongs to another launch.
    FOR_EACH(i, ELEMENTS) {
        const offset_t feature = origin + i % PARTS * LANES + lane;
        if (feature >= from && feature < to) target[i * LANES + lane] = tile.elements[i];
    }
}
