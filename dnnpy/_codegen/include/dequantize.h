// The real values of src and weights, in any type and layout, with any scales and zero points.

#define DEQUANTIZED(t, width, b, i, j) \
    ((t##_load##width(b, i, j) - t##_zero_points_load##width(b, i, j)) * t##_scales_load##width(b, i, j))
#define src_value(b, m, k) DEQUANTIZED(src, , b, m, k)
#define src_value8(b, m, k) DEQUANTIZED(src, 8, b, m, k)

// A weight is `weights_load * weights_group_scale + weights_group_offset`. The last two are the
// same for all k in a run of `GemmProblem.k_common_group`. The 8 forms give columns n..n+7.
//
// `weights_load` is the stored number or, with HAS_weights_codebook, its entry in the constant
// array `weights_codebook`. The offset is `weights_group_min` less the scaled zero point.
#if HAS_weights_super_scales
#define GROUP_SCALE(width, b, k, n) \
    (weights_super_scales_load##width(b, k, n) * weights_scales_load##width(b, k, n))
#else
#define GROUP_SCALE(width, b, k, n) weights_scales_load##width(b, k, n)
#endif

// Adding -0 changes no value, so it costs nothing.
#if HAS_weights_super_mins
#define GROUP_MIN(width, b, k, n) \
    (weights_super_mins_load##width(b, k, n) * weights_mins_load##width(b, k, n))
#elif HAS_weights_mins
#define GROUP_MIN(width, b, k, n) weights_mins_load##width(b, k, n)
#else
#define GROUP_MIN(width, b, k, n) ((real##width)(-0.0f))
#endif

#if HAS_weights_zero_points
#define GROUP_OFFSET(width, b, k, n) \
    (GROUP_MIN(width, b, k, n) -     \
     weights_zero_points_load##width(b, k, n) * GROUP_SCALE(width, b, k, n))
#else
#define GROUP_OFFSET GROUP_MIN
#endif

#define WEIGHT(width, b, k, n)                                                   \
    ((weights_load##width(b, k, n) - weights_zero_points_load##width(b, k, n)) * \
     GROUP_SCALE(width, b, k, n) + GROUP_MIN(width, b, k, n))

#define weights_group_scale(b, k, n) GROUP_SCALE(, b, k, n)
#define weights_group_scale8(b, k, n) GROUP_SCALE(8, b, k, n)
#define weights_group_min(b, k, n) GROUP_MIN(, b, k, n)
#define weights_group_min8(b, k, n) GROUP_MIN(8, b, k, n)
#define weights_group_offset(b, k, n) GROUP_OFFSET(, b, k, n)
#define weights_group_offset8(b, k, n) GROUP_OFFSET(8, b, k, n)
#define weights_value(b, k, n) WEIGHT(, b, k, n)
#define weights_value8(b, k, n) WEIGHT(8, b, k, n)
