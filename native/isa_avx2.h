// The primitives of vector.h for AVX2, with and without AVX-VNNI.
#pragma once

#include <immintrin.h>

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats load_halves(const Half *from) { return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from)); }

INLINE Ints load_bytes(const uint8_t *from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)); }

INLINE Bits look_up(const uint8_t *table, Bits codes) {
    return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
}

#ifdef ISA_AVX_VNNI

enum { HAS_WIDE_INPUTS = 0, HAS_BYTE_VALUES = 1 };
// The rows whose sums fit in the registers together.
enum { BYTE_ROWS = 6, PACKED_ROWS = 5, STRIP_ROWS = 6 };

INLINE Ints dot_bytes(Ints sums, Bits weights, Ints inputs) {
    return (Ints)_mm256_dpbusd_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
}

INLINE Ints dot_small_bytes(Ints sums, Bits weights, Ints inputs) { return dot_bytes(sums, weights, inputs); }

INLINE Ints widen_sums(Ints sums) { return sums; }

// As an intrinsic, the compiler may split it into two instructions.
INLINE Ints dot_words(Ints sums, Ints a, Ints b) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

#else

// AVX2's product of bytes saturates at 16 bits, which 8-bit weights would reach. Its product of words does not.
enum { HAS_WIDE_INPUTS = 1, HAS_BYTE_VALUES = 0 };
enum { BYTE_ROWS = 6, PACKED_ROWS = 5, STRIP_ROWS = 6 };

INLINE Ints dot_bytes(Ints sums, Bits weights, Ints inputs) {
    return in_order((Ints)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)weights, (__m256i)inputs)));
}

// These sums are 16 bits wide, which holds 32 inputs for weights of four bits, and 8 for those of six.
INLINE Ints dot_small_bytes(Ints sums, Bits weights, Ints inputs) {
    return in_order((Ints)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs)));
}

INLINE Ints widen_sums(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }

INLINE Ints dot_words(Ints sums, Ints a, Ints b) { return dot_bytes(sums, (Bits)a, b); }

#endif
