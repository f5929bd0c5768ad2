// The primitives of vector.h for 64-bit ARM with the dot-product extension. A vector is two of its 32 registers.
#pragma once

#include <arm_neon.h>

enum { HAS_WIDE_INPUTS = 0, HAS_BYTE_VALUES = 0 };
// The rows whose sums fit in the registers together.
enum { BYTE_ROWS = 6, PACKED_ROWS = 5, STRIP_ROWS = 6 };

typedef union {
    Ints whole;
    int32x4_t halves[2];
} Registers;

#define FOR_EACH_HALF(half) UNROLL for (int half = 0; half < 2; half++)

INLINE int32x4_t half_of(Ints vector, int half) { return (Registers){vector}.halves[half]; }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return __builtin_elementwise_fma(a, b, c); }

INLINE Floats load_halves(const Half *from) {
    typedef _Float16 LaneHalves VECTOR(LANES * sizeof(Half));
    return __builtin_convertvector(*(const LaneHalves *)from, Floats);
}

INLINE Ints load_bytes(const uint8_t *from) {
    typedef int8_t LaneBytes VECTOR(LANES);
    return __builtin_convertvector(*(const LaneBytes *)from, Ints);
}

INLINE Bits look_up(const uint8_t *table, Bits codes) {
    Registers levels;
    FOR_EACH_HALF(half) {
        levels.halves[half] = (int32x4_t)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)half_of((Ints)codes, half));
    }
    return (Bits)levels.whole;
}

// The instruction takes both sides as signed, which weights of up to 6 bits are too.
INLINE Ints dot_small_bytes(Ints sums, Bits weights, Ints inputs) {
    Registers result;
    FOR_EACH_HALF(half) {
        int8x16_t signed_weights = (int8x16_t)half_of((Ints)weights, half);
        result.halves[half] = vdotq_s32(half_of(sums, half), signed_weights, (int8x16_t)half_of(inputs, half));
    }
    return result.whole;
}

// Each weight is taken as BYTE_LEVEL_BIAS less than it is, which formats.h makes up for in the zero point.
INLINE Ints dot_bytes(Ints sums, Bits weights, Ints inputs) {
    const uint32_t top_bits = 0x80808080;
    return dot_small_bytes(sums, weights ^ top_bits, inputs);
}

INLINE Ints widen_sums(Ints sums) { return sums; }

INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    Registers products;
    FOR_EACH_HALF(half) {
        int16x8_t left = (int16x8_t)half_of(a, half);
        int16x8_t right = (int16x8_t)half_of(b, half);
        int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
        products.halves[half] = vpaddq_s32(low, vmull_high_s16(left, right));
    }
    return sums + products.whole;
}
