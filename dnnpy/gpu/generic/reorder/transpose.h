// Copies between layouts whose innermost axes differ: x in src, and y in dst.
//
//   X_END, Y_START, Y_END    what is written, padding included. x counts as src does, and y as dst
//   TILE_X, TILE_Y           what a work-group moves
//   WIDTH_X, WIDTH_Y         the elements in a vector
//   DECLARE_INDICES(group)   declares tile_x, tile_y and the indices of the other axes
//   SRC_AT, DST_AT           offsets; IN_SRC says whether src may be read, IS_PADDING what is zero
//   INDICES                  b, m and n for the parameters and the epilogue

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

#define DECLARE_TILE                 \
    DECLARE_INDICES(get_group_id(0)) \
    const idx x0 = tile_x * TILE_X, y0 = Y_START / WIDTH_Y * WIDTH_Y + tile_y * TILE_Y;

// Whether all of the vector of dst that starts at y is written.
#define IS_WHOLE(y) \
    ((Y_START % WIDTH_Y == 0 || (y) >= Y_START) && (Y_END % WIDTH_Y == 0 || (y) + WIDTH_Y <= Y_END))

INLINE dst_t converted(PARAMS, src_t raw, idx b, idx m, idx n) {
#if COPIES_BITS
    return raw;
#else
    return result((src_decode(raw) - src_zero_points_load(b, m, n)) * src_scales_load(b, m, n), b, m, n);
#endif
}
