// What the generated steps use, on planes and on sheets. `real` and `offset` are defined before it.

typedef long long wide;
#define INLINE __device__ __forceinline__
#define FOR_EACH(name, count) _Pragma("unroll") for (int name = 0; name < count; name++)

// The one-sided terms of one pixel. An offset from one base takes far fewer instructions than a pointer.
struct Terms {
    const real* all;
    offset first, stride;
    INLINE real operator[](int term) const { return all[first + term * stride]; }
    INLINE Terms from(offset term) const { return Terms{all, first + term * stride, stride}; }
};

INLINE real squared(real value, real times) {
    for (int time = 0; time < int(times); time++) value *= value;
    return value;
}

// See bilinear_forms.py, which has the layout of `list`.
INLINE real bilinear(real t, const Terms& left, const Terms& right, const real* list) {
    real total = 0;
    for (int count = int(*list++); count > 0; count--) {
        const int i = int(*list++), j = int(*list++);
        real value = 0;
        for (int length = int(*list++); length > 0; length--) value = value * t + *list++;
        total += value * (left[i] * right[j] + left[j] * right[i]);
    }
    return total;
}

INLINE real held(real value, real edge) { return fabs(value) > edge ? copysign(real(1), value) : value; }

// Of 0, or of a number between a rounding error and 1. sqrt() branches for the ends of the range of
// floats, which keeps the pairs of a group from sharing constants and hiding each other's latency.
INLINE real root_of_gap(real gap) {
    const real inverse = rsqrtf(float(gap) + 1e-30f), half = real(0.5) * inverse;
    real root = gap * inverse;
    FOR_EACH(newton, int(sizeof(real)) / 4) root = fma(fma(-root, root, gap), half, root);
    return root;
}
