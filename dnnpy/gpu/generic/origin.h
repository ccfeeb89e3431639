// A norm subtracts a typical element, its origin, before it sums anything. A mean far from zero
// then costs no precision. The origin is the median of three elements, so an outlier is not chosen.

// Sample 0, 1 or 2 among `count` places. The odd fractions avoid the borders of an image.
#define SAMPLE(count, which) ((idx)((long)(count) * (1187 + 1102 * (which)) >> 12))

INLINE real median(real a, real b, real c) { return fmax(fmin(a, b), fmin(fmax(a, b), c)); }
