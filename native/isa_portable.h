// The primitives of vector.h with no intrinsics. They are slow, and the reference for the others.
#pragma once

enum { HAS_WIDE_INPUTS = 0 };
enum { BYTE_ROWS = 1, PACKED_ROWS = 1 };

// An FP16 number's bits, moved to a float's places, give a float that is smaller by this factor.
static const float HALF_BIAS = 0x1p112F;
enum { HALF_SHIFT = 13, HALF_SIGN = 0x8000, HALF_INFINITY = 0x7C00, HALF_NAN = 0x7E00, SIGN_SHIFT = 16 };
static const float SMALLEST_NORMAL_HALF = 0x1p-14F;
static const float SMALLEST_HALF = 0x1p-24F;
static const float HALF_OVERFLOW = 65520.0F;

typedef union {
    float value;
    uint32_t bits;
} FloatBits;

static inline float from_half(Half half) {
    uint32_t magnitude = half & (HALF_SIGN - 1);
    float value = (FloatBits){.bits = magnitude << HALF_SHIFT}.value * HALF_BIAS;
    if (magnitude >= HALF_INFINITY) {
        value = magnitude == HALF_INFINITY ? __builtin_inff() : __builtin_nanf("");
    } else if (value < SMALLEST_NORMAL_HALF) {
        value = (float)magnitude * SMALLEST_HALF;
    }
    return half & HALF_SIGN ? -value : value;
}

static inline Half to_half(float value) {
    uint32_t sign = ((FloatBits){value}.bits >> SIGN_SHIFT) & HALF_SIGN;
    float magnitude = __builtin_fabsf(value);
    if (!(magnitude < HALF_OVERFLOW)) {
        return sign | (__builtin_isnan(value) ? HALF_NAN : HALF_INFINITY);
    }
    if (magnitude < SMALLEST_NORMAL_HALF) {
        const float anchor = 0.5F;  // a float near it has steps of SMALLEST_HALF
        return sign | ((FloatBits){magnitude + anchor}.bits - (FloatBits){anchor}.bits);
    }
    uint32_t bits = (FloatBits){magnitude / HALF_BIAS}.bits;
    uint32_t is_odd = (bits >> HALF_SHIFT) & 1;  // a tie rounds to the even neighbour
    return sign | ((bits + (1 << (HALF_SHIFT - 1)) - 1 + is_odd) >> HALF_SHIFT);
}

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return (a * b) + c; }

INLINE Floats load_halves(const Half *from) {
    Floats values = {0};
    for (int lane = 0; lane < LANES; lane++) {
        values[lane] = from_half(from[lane]);
    }
    return values;
}

INLINE void store_halves(Half *to, Floats values) {
    for (int lane = 0; lane < LANES; lane++) {
        to[lane] = to_half(values[lane]);
    }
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
    const int top_byte = 24;
    for (int shift = 0; shift <= top_byte; shift += __CHAR_BIT__) {
        Ints weight = (Ints)((weights << shift) >> top_byte);
        Ints input = (Ints)((Bits)inputs << shift) >> top_byte;
        sums += weight * input;
    }
    return sums;
}

INLINE Ints dot_small_bytes(Ints sums, Bits weights, Ints inputs) { return dot_bytes(sums, weights, inputs); }

INLINE Ints dot_nibbles(Ints sums, Bits weights, Ints inputs) { return dot_bytes(sums, weights, inputs); }

INLINE Ints finish_nibbles(Ints sums) { return sums; }
