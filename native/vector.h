// The thin vector layer. Each kernel is written once over it, and an instruction set adds only these primitives:
//
//   multiply_add                  a * b + c
//   load_halves                   FP16 values in memory
//   load_bytes                    signed bytes in memory, one to a lane
//   look_up                       each byte's entry in a table of 16 bytes
//   dot_small_bytes, widen_sums   weights of up to 6 bits times 8-bit inputs. Where HAS_WIDE_INPUTS, sums are narrow
//   dot_bytes                     8-bit weights times inputs of 8 bits, or of 16 where HAS_WIDE_INPUTS
//   dot_words                     pairs of signed 16-bit numbers
//
// HAS_BYTE_VALUES says that `dot_bytes` is one instruction for any bytes, so that attention mixes its values with it.
#pragma once

#include <stdint.h>

#include "cpu.h"

#ifdef ISA_AVX512_VNNI
enum { LANES = 16 };
#else
enum { LANES = 8 };
#endif

// Every product fills two vectors of outputs at a time, so that each input that is loaded is used twice.
enum { TILE_VECTORS = 2, TILE = TILE_VECTORS * LANES };
enum { MAX_TILE_ROWS = 8 };  // that are multiplied together. No instruction set has registers for more
enum { VECTOR_BYTES = 4 * LANES, CACHE_LINE = 64 };
enum { MANTISSA_BITS = 23 };  // of a float

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("clang loop unroll(full)")
// A vector that may lie at any address, and over memory of any type.
#define VECTOR(bytes) __attribute__((vector_size(bytes), aligned(1), may_alias))

typedef uint16_t Half;
typedef float Floats VECTOR(VECTOR_BYTES);
typedef int32_t Ints VECTOR(VECTOR_BYTES);
typedef uint32_t Bits VECTOR(VECTOR_BYTES);
typedef int16_t LaneWords VECTOR(LANES * sizeof(int16_t));  // one for each lane

// Left alone, the compiler regroups a run of integer sums into a tree, which does not fit in AVX2's registers.
INLINE Ints in_order(Ints sums) {
#ifdef ISA_AVX2
    __asm__("" : "+x"(sums));
#endif
    return sums;
}

#ifdef ISA_AVX512_VNNI
#include "isa_avx512.h"
#elif defined(ISA_AVX2) || defined(ISA_AVX_VNNI)
#include "isa_avx2.h"
#elif defined(ISA_NEON)
#include "isa_neon.h"
#else
#include "isa_portable.h"
#endif

#ifdef ISA_NEON
enum { BYTE_LEVEL_BIAS = 128 };
#else
enum { BYTE_LEVEL_BIAS = 0 };
#endif

// Adding this rounds a small float to the nearest integer, which is then in the sum's low bits.
static const float ROUNDING_BIAS = 0x1.8p23F;

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

INLINE int64_t round_up(int64_t value, int64_t multiple) { return divide_up(value, multiple) * multiple; }

INLINE Floats splat(float value) { return value - (Floats){0}; }

INLINE Floats load(const float *from) { return *(const Floats *)from; }

INLINE void store(float *to, Floats values) { *(Floats *)to = values; }

// The values from `at` on, with `padding` in the lanes beyond `count`.
INLINE Floats load_padded(const float *values, int64_t at, int64_t count, float padding) {
    if (at + LANES <= count) {
        return load(values + at);
    }
    Floats last = splat(padding);
    for (int lane = 0; at + lane < count; lane++) {
        last[lane] = values[at + lane];
    }
    return last;
}

// Stores at `at`, but not the lanes beyond `count`.
INLINE void store_within(float *to, int64_t at, int64_t count, Floats values) {
    if (at + LANES <= count) {
        store(to + at, values);
        return;
    }
    for (int lane = 0; at + lane < count; lane++) {
        to[at + lane] = values[lane];
    }
}

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Lanes of `chosen` where `mask` is true, and of `other` elsewhere.
INLINE Floats blend(Ints mask, Floats chosen, Floats other) {
    return (Floats)((mask & (Ints)chosen) | (~mask & (Ints)other));
}

// `b` wherever either is NaN.
INLINE Floats larger(Floats a, Floats b) { return blend(a > b, a, b); }

INLINE float sum_lanes(Floats values) {
    UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLL for (int lane = 0; lane < half; lane++) { values[lane] += values[lane + half]; }
    }
    return values[0];
}

INLINE Ints lane_numbers(void) {
    Ints numbers;
    UNROLL for (int lane = 0; lane < LANES; lane++) { numbers[lane] = lane; }
    return numbers;
}

// The largest lane, in every lane.
INLINE Floats largest_lane(Floats values) {
    UNROLL for (int distance = LANES / 2; distance > 0; distance /= 2) {
        Floats others;
        UNROLL for (int lane = 0; lane < LANES; lane++) { others[lane] = values[lane ^ distance]; }
        values = larger(others, values);
    }
    return values;
}

// 2 to the power of x, times a gain, to four digits, for an x within a half of zero.
INLINE Floats rough_power_of_fraction(Floats x, const float gain) {
    const float series[] = {0.05517167F, 0.24261112F, 0.69326098F, 0.99992807F};  // the best cubic
    Floats power = splat(series[0] * gain);
    UNROLL for (unsigned term = 1; term < sizeof series / sizeof *series; term++) {
        power = multiply_add(power, x, splat(series[term] * gain));
    }
    return power;
}

// The same for any x. Below the least normal float it is that, or zero. NaN stays NaN.
INLINE Floats rough_power_of_two(Floats x, const float gain) {
#ifdef ISA_AVX512_VNNI
    Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_scalef_ps(rough_power_of_fraction(fraction, gain), x - fraction);
#else
    const float least = -125.0F;
    x = larger(splat(least), x);
    Floats biased = x + ROUNDING_BIAS;
    Floats power = rough_power_of_fraction(x - (biased - ROUNDING_BIAS), gain);
    return (Floats)((Bits)power + ((Bits)biased << MANTISSA_BITS));
#endif
}

typedef union {
    int32_t bits;
    float value;
} FloatBits;

// The largest magnitude, or `least`. As integers, magnitudes keep their order and NaN is above all, so NaN is kept.
INLINE float find_peak(const float *values, int64_t count, float least) {
    Ints peaks = (Ints)splat(least);
    for (int64_t i = 0; i < count; i += LANES) {
        peaks = __builtin_elementwise_max(peaks, (Ints)load_padded(values, i, count, 0.0F) & INT32_MAX);
    }
    return (FloatBits){__builtin_reduce_max(peaks)}.value;
}

// For weights, keys and values, which come from memory. A shallow first level drops prefetches while it is busy, and
// then a pass of several rows waits for memory between its sums. So there they go to the second level.
INLINE void prefetch_stream(const void *line) {
#ifdef ISA_AVX512_VNNI  // which every CPU with a deep one has
    if (has_deep_first_level) {
        __builtin_prefetch(line, 0, 3);
        return;
    }
#endif
    __builtin_prefetch(line, 0, 2);
}

// For floats that another core may hold, or that a wide pass has pushed out of the cache.
INLINE void prefetch_floats(const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i += CACHE_LINE / sizeof(float)) {
        __builtin_prefetch(values + i, 1);
    }
}

// For a small float.
INLINE Ints round_to_ints(Floats values) { return (Ints)(values + ROUNDING_BIAS) - (Ints)splat(ROUNDING_BIAS); }

// e to the power of x, as 2^n * e^r with a small r. It is exactly 0 far below zero, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
    const float limit = 87.0F;  // beyond it, 2^n is no normal float
    const float log2_e = 1.44269504F;
    const float ln2_high = 0.693359375F;  // short enough for n times it to be exact
    const float ln2_low = -2.12194440e-4F;
    const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 1.0F / 2, 1.0F, 1.0F};

    x = blend(x > limit, splat(limit), x);
    Floats biased = multiply_add(x, splat(log2_e), splat(ROUNDING_BIAS));
    Floats n = biased - ROUNDING_BIAS;
    Floats r = multiply_add(n, splat(-ln2_high), x);
    r = multiply_add(n, splat(-ln2_low), r);
    Floats series = splat(taylor[0]);
    UNROLL for (unsigned term = 1; term < sizeof taylor / sizeof *taylor; term++) {
        series = multiply_add(series, r, splat(taylor[term]));
    }
    Floats power_of_two = (Floats)(((Bits)biased << MANTISSA_BITS) + (Bits)splat(1.0F));
    return blend(x < -limit, splat(0.0F), series * power_of_two);
}
