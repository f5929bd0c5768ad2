// The primitives of vector.h for AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

enum { HAS_WIDE_INPUTS = 0, HAS_BYTE_VALUES = 1 };
// The rows whose sums fit in the registers together.
enum { BYTE_ROWS = 8, PACKED_ROWS = 8, STRIP_ROWS = 6 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats load_halves(const Half *from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from)); }

INLINE Ints load_bytes(const uint8_t *from) { return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)); }

INLINE Bits look_up(const uint8_t *table, Bits codes) {
    return (Bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), (__m512i)codes);
}

INLINE Ints dot_bytes(Ints sums, Bits weights, Ints inputs) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)inputs);
}

INLINE Ints dot_small_bytes(Ints sums, Bits weights, Ints inputs) { return dot_bytes(sums, weights, inputs); }

INLINE Ints widen_sums(Ints sums) { return sums; }

// As an intrinsic, the compiler may split it into two instructions.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
