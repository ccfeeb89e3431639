// The parameters of mode "dynamic", from a group's range, which always takes in 0.
// LARGEST is the largest value of the quantized type.

INLINE float dynamic_scale(real low, real high) {
#if ASYMMETRIC
    const float scale = (high / 2 - low / 2) / (LARGEST / 2);  // Halves cannot overflow.
#else
    const float scale = fmax(high, -low) / LARGEST;
#endif
    return high == low ? 1.0f : fmax(scale, FLT_MIN);
}

INLINE real dynamic_zero_point(real low, float scale) {
    return ASYMMETRIC ? fmin(fmax(rint(-low / scale), (real)0), LARGEST) : 0;
}
