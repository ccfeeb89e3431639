// Concatenates any layouts and types, one work-item for each element.
//
// The positions count along the concat axis, over this launch's sources only.
//   DECLARE_INDICES  from a work-item to `position` and the indices of the other axes
//   SRC_OFFSET       the element's offset in `source`
//   DST_OFFSET       and in dst
//   NIBBLE           for a 4-bit dst, the half of each byte that this launch writes

#include "_codegen/include/sources.h"

kernel void concat_ref(PARAMS) {
    if (get_global_id(0) >= (size_t)ITEMS) return;
    DECLARE_INDICES(get_global_id(0))
    const Source source = source_at(ARGS, START + position);
    const offset_t index = START + position - source.start;
    const long offset = DST_OFFSET;
#if dst_bits == 4
    if (((dst_first + offset) & 1) != NIBBLE) return;
#endif
    dst_put(offset, converted(source, source_get(source, SRC_OFFSET)));
}
