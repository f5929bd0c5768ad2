// The primitives of vector.h with no intrinsics. They are slow, and the reference for the others.
#pragma once

enum { HAS_WIDE_INPUTS = 0, HAS_BYTE_VALUES = 0 };
enum { BYTE_ROWS = 1, PACKED_ROWS = 1, STRIP_ROWS = 1 };

// An FP16 number's bits, moved to a float's places, give a float that is smaller by this factor.
static const float HALF_BIAS = 0x1p112F;
enum { HALF_SHIFT = 13, HALF_SIGN = 0x8000, HALF_INFINITY = 0x7C00, SIGN_SHIFT = 16 };
enum { HALF_SMALLEST_NORMAL = 0x0400, FLOAT_INFINITY = 0x7F800000 };
static const float SMALLEST_HALF = 0x1p-24F;

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return (a * b) + c; }

INLINE Floats load_halves(const Half *from) {
    typedef Half LaneHalves VECTOR(LANES * sizeof(Half));
    Ints halves = __builtin_convertvector(*(const LaneHalves *)from, Ints);
    Ints magnitudes = halves & (HALF_SIGN - 1);
    Ints normal = (Ints)((Floats)(magnitudes << HALF_SHIFT) * HALF_BIAS);
    Ints subnormal = (Ints)(__builtin_convertvector(magnitudes, Floats) * SMALLEST_HALF);
    Ints is_subnormal = magnitudes < HALF_SMALLEST_NORMAL;
    Ints values = (is_subnormal & subnormal) | (~is_subnormal & normal);
    values |= (magnitudes >= HALF_INFINITY) & FLOAT_INFINITY;
    return (Floats)((Bits)values | ((Bits)(halves & HALF_SIGN) << SIGN_SHIFT));
}

INLINE Ints load_bytes(const uint8_t *from) {
    typedef int8_t LaneBytes VECTOR(LANES);
    return __builtin_convertvector(*(const LaneBytes *)from, Ints);
}

INLINE Bits look_up(const uint8_t *table, Bits codes) {
    typedef uint8_t Bytes VECTOR(VECTOR_BYTES);
    Bytes bytes = (Bytes)codes;
    for (int i = 0; i < VECTOR_BYTES; i++) {
        bytes[i] = table[bytes[i]];
    }
    return (Bits)bytes;
}

// In each lane: four unsigned bytes of weights times four signed bytes of inputs.
INLINE Ints dot_bytes(Ints sums, Bits weights, Ints inputs) {
    typedef int16_t Words VECTOR(VECTOR_BYTES);  // one such product fits in a word
    const int byte = __CHAR_BIT__;
    const int word = 2 * byte;
    Bits even = (Bits)(((Words)weights & UINT8_MAX) * ((Words)((Bits)inputs << byte) >> byte));
    Bits odd = (Bits)(((Words)(weights >> byte) & UINT8_MAX) * ((Words)inputs >> byte));
    Ints low = ((Ints)(even << word) >> word) + ((Ints)(odd << word) >> word);
    return sums + low + ((Ints)even >> word) + ((Ints)odd >> word);
}

INLINE Ints dot_small_bytes(Ints sums, Bits weights, Ints inputs) { return dot_bytes(sums, weights, inputs); }

INLINE Ints widen_sums(Ints sums) { return sums; }

INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    const int word = 2 * __CHAR_BIT__;
    Ints low = ((Ints)((Bits)a << word) >> word) * ((Ints)((Bits)b << word) >> word);
    return sums + low + ((a >> word) * (b >> word));
}
