// A tile of integer weights times a few quantised rows: where nearly all of a pass's time goes.
#pragma once

#include "formats.h"
#include "pass.h"

typedef struct {
    const uint8_t *weights;
    const uint8_t *ahead;  // what to prefetch meanwhile
    int64_t pace;          // the bytes by which `ahead` moves for each cache line of weights
} Tile;

// The rows whose sums fit in the registers together. Codes that must be unpacked take some of those.
INLINE int rows_in_registers(int64_t bits) { return bits >= BYTE_BITS ? BYTE_ROWS : PACKED_ROWS; }

// Whether a group is one block of activations, as in every GGUF type.
INLINE bool has_small_groups(const Matrix *matrix) {
    return matrix->group_size <= min(matrix->block_size, 2 * INPUT_STEP);
}

// outputs[row] = inputs[row] times the tile, for up to `rows_in_registers` rows.
void multiply_tile(float outputs[][TILE], Buffer inputs, int64_t rows, const Matrix *matrix, const Tile *tile);

// A strip is a part of a tile, unpacked. It stays in the first-level cache while all the rows read it.
enum { STRIP_INPUTS = 2 * SUPER_GROUP };
enum { LEAST_STRIP_ROWS = 42 };  // that repay the unpacking

// Larger groups spend too little on their scales to gain by it.
INLINE bool has_strips(const Matrix *matrix) {
    return matrix->bits != HALF_BITS && has_small_groups(matrix) && matrix->group_size == matrix->block_size;
}

// The same bits as `multiply_tile`, for any multiple of STRIP_ROWS.
void multiply_strips(float outputs[][TILE], Buffer inputs, int64_t rows, const Matrix *matrix, const uint8_t *weights);
