// A convolution's src for loaders that fetch many elements of a row: what depends on the row, a Patch,
// is worked out apart from what depends on the column, a Tap.
//
// Each spatial axis has a bit for each of the kernel's positions. A patch sets those that fall into
// padding, and a tap those at which it lies. Without SEPARABLE_PATCHES the bits would not fit a word,
// or offsets do not add up, and the two just hold their indices.

typedef struct { long start; uint gaps; } Patch;
typedef struct { long offset; uint bits; } Tap;

#define BEYOND_K 0x80000000u

#if SEPARABLE_PATCHES
#define patch_has(b, patch, tap) (!((patch).gaps & (tap).bits))
#define patch_offset(b, patch, tap) ((patch).start + (tap).offset)
#else
#define src_patch_start(i) (i)
#define src_patch_gaps(i) 0
#define src_tap_offset(b, j) (j)
#define src_tap_bits(j) 1
#define patch_offset(b, patch, tap) src_offset(b, (patch).start, (tap).offset)
#define patch_has(b, patch, tap) (!((patch).gaps & (tap).bits) && patch_offset(b, patch, tap) >= 0)
#endif

// Rows beyond M and columns beyond K have no elements.
INLINE Patch patch_at(PARAMS, idx m) {
    return (Patch){src_patch_start(m), m < M ? src_patch_gaps(m) | BEYOND_K : ~0u};
}

INLINE Tap tap_at(PARAMS, idx b, idx k) {
    return (Tap){src_tap_offset(b, k), k < K ? src_tap_bits(k) : BEYOND_K};
}
