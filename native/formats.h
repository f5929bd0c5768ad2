// How a tile of TILE outputs is laid out, and how its codes and scales are read. packing.py writes it.
//
//   tile         its groups in turn. With 8-bit scales, each SUPER_GROUP of inputs starts with a super header
//   super header FP16 factors for the scales, and then for the offsets if it has any
//   group        its steps, and then its scales, its zero points in FP16 and its offsets, as far as it has them
//   step         `bits` vectors, which hold the codes for INPUT_STEP inputs
//
// Each scale, zero point, offset or factor is TILE values side by side. An FP16 tile has TILE weights for each input.
//
// A quad is a vector with four bytes in each lane: the codes of four inputs, for the lane's output. A step holds eight,
// which go by input and then by the tile's vector. The same byte of each of a step's vectors, read as one little-endian
// number, is that byte's code from each of the quads in turn. So any width wastes no bit, and needs only shifts.
#pragma once

#include <stdbool.h>

#include "abi.h"
#include "vector.h"

enum { NIBBLE_BITS = 4, BYTE_BITS = 8, QUAD_INPUTS = 4 };
enum { EVERY_BYTE = 0x01010101, TILE_HALF_BYTES = TILE * sizeof(Half) };

INLINE Bits low_bits(Bits bytes, int count) { return bytes & (EVERY_BYTE * ((1U << count) - 1)); }

// The codes of the inputs from QUAD_INPUTS * `quad` on, for one of the tile's vectors.
INLINE Bits read_quad(const uint8_t *step, int bits, int quad, int vector) {
    int start = ((quad * TILE_VECTORS) + vector) * bits;
    const Bits *holder = (const Bits *)step + (start / BYTE_BITS);
    int shift = start % BYTE_BITS;
    int here = (int)min(bits, BYTE_BITS - shift);
    Bits codes = low_bits(holder[0] >> shift, here);
    return here == bits ? codes : codes | (low_bits(holder[1], bits - here) << here);
}

// What turns the levels of one group into weights: weight = scale * level - offset.
typedef struct {
    Floats scales[TILE_VECTORS];
    Floats offsets[TILE_VECTORS];
} Affine;

// What `dot_bytes` takes off each level, and so what is taken off the zero point too.
INLINE float level_bias(const Matrix *matrix) { return matrix->has_byte_levels ? BYTE_LEVEL_BIAS : 0.0F; }

// Without these, a group's offset is its scale times the matrix's one zero point.
INLINE bool has_group_offsets(const Matrix *matrix) { return matrix->has_zero_points || matrix->has_offsets; }

INLINE int64_t super_header_bytes(const Matrix *matrix) {
    return matrix->scale_format == SCALES_I8 ? (1 + matrix->has_offsets) * TILE_HALF_BYTES : 0;
}

// The inputs between two super headers, or all of them if there are none.
INLINE int64_t super_group_size(const Matrix *matrix) {
    return matrix->scale_format == SCALES_I8 ? SUPER_GROUP : matrix->inputs;
}

INLINE const uint8_t *read_halves(Floats values[TILE_VECTORS], const uint8_t *from) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) { values[v] = load_halves((const Half *)from + (v * LANES)); }
    return from + TILE_HALF_BYTES;
}

INLINE const uint8_t *read_multiples(Floats values[TILE_VECTORS], const uint8_t *from, const uint8_t *factors) {
    read_halves(values, factors);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) { values[v] *= to_floats(load_bytes(from + (v * LANES))); }
    return from + TILE;
}

// A byte stands for 2 ** (byte - 128). The two smallest give no normal float, and are taken as zero.
INLINE const uint8_t *read_powers_of_two(Floats values[TILE_VECTORS], const uint8_t *from) {
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Ints exponents = (load_bytes(from + (v * LANES)) & UINT8_MAX) - 1;
        values[v] = (Floats)(__builtin_elementwise_max(exponents, (Ints){0}) << MANTISSA_BITS);
    }
    return from + TILE;
}

// Reads what follows a group's steps, and returns where the group ends.
INLINE const uint8_t *read_affine(Affine *affine, const Matrix *matrix, const uint8_t *from, const uint8_t *header) {
    bool has_header = matrix->scale_format == SCALES_I8;
    if (matrix->scale_format == SCALES_F16) {
        from = read_halves(affine->scales, from);
    } else {
        from = has_header ? read_multiples(affine->scales, from, header) : read_powers_of_two(affine->scales, from);
    }

    Floats zero_points[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) { zero_points[v] = splat(matrix->zero_point); }
    if (matrix->has_zero_points) {
        from = read_halves(zero_points, from);
    }
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        affine->offsets[v] = affine->scales[v] * (zero_points[v] - level_bias(matrix));
    }

    if (matrix->has_offsets) {
        Floats offsets[TILE_VECTORS];
        from = has_header ? read_multiples(offsets, from, header + TILE_HALF_BYTES) : read_halves(offsets, from);
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { affine->offsets[v] += offsets[v]; }
    }
    return from;
}
