// Addresses in a concat that is seen as rows of one line; see concat_lines.py.
//
//   START, END, PADDED_END      the launch copies from START up to END, and then writes zeros
//   DST_BLOCK, SRC_BLOCK        the line's blocks in dst and in the sources; 0 if it is whole
//   DECLARE_INDICES(item)       declares `column`, `segment` and the row indices
//   DST_ROW, SRC_ROW            the offset of the item's first row, in dst and in `source`
//   TILE_ROWS, *_ROW_STEP       how many rows an item has, and how far apart they lie
//   ROWS_LEFT                   how many exist from its first on; none, at the end of a band

#include "_codegen/include/sources.h"

#define BLOCKED(position, block, stride) \
    ((offset_t)((uoffset_t)(position) / (block) * (stride) + (uoffset_t)(position) % (block)))

#if DST_BLOCK
#define dst_at(position) (DST_ROW + BLOCKED(position, DST_BLOCK, DST_BLOCK_STRIDE))
#define SEGMENT_ORIGIN ((START / DST_BLOCK + segment) * DST_BLOCK)
#define SEGMENT_START max(START, (offset_t)SEGMENT_ORIGIN)
#define SEGMENT_END min(PADDED_END, (offset_t)(SEGMENT_ORIGIN + DST_BLOCK))
#else
#define dst_at(position) (DST_ROW + (position))
#define SEGMENT_START START
#define SEGMENT_END PADDED_END
#endif

#if SRC_BLOCK
#define src_at(position) (SRC_ROW + BLOCKED((position) - source.start, SRC_BLOCK, source.block_stride))
#else
#define src_at(position) (SRC_ROW + ((position) - source.start))
#endif
