// The parameters of a lane's four columns, in one group along K, as the bits that were loaded.

typedef struct { uint4 scales, zero_points, super_scales, mins, super_mins; } Quads;

INLINE Quads load_quads(PARAMS, int b, int k, int n) {
#define LOAD(name) weights_##name##_quad(b, k, n)
    return (Quads){LOAD(scales), LOAD(zero_points), LOAD(super_scales), LOAD(mins), LOAD(super_mins)};
}

#define of_quads(name, quads, r) weights_##name##_of_quad((quads).name, r)
#define scale_of(quads, r) ((float)of_quads(super_scales, quads, r) * of_quads(scales, quads, r))
#define zero_of(quads, r) of_quads(zero_points, quads, r)
#define min_of(quads, r) ((float)of_quads(super_mins, quads, r) * of_quads(mins, quads, r))
