// The real values of src and weights, in any type and layout, with any scales and zero points.

#define DEQUANTIZED(t, width, b, i, j) \
    ((t##_load##width(b, i, j) - t##_zero_points_load##width(b, i, j)) * t##_scales_load##width(b, i, j))
#define src_value(b, m, k) DEQUANTIZED(src, , b, m, k)
#define src_value8(b, m, k) DEQUANTIZED(src, 8, b, m, k)
#define weights_value(b, k, n) DEQUANTIZED(weights, , b, k, n)
