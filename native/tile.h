// A tile of integer weights times a few quantised rows: where nearly all of a pass's time goes.
#pragma once

#include "formats.h"
#include "pass.h"

enum { MAX_TILE_ROWS = QUERY_TILE };  // no instruction set has registers for more

typedef struct {
    const uint8_t *weights;
    const uint8_t *ahead;  // what to prefetch meanwhile
    int64_t pace;          // the bytes by which `ahead` moves for each cache line of weights
} Tile;

// The rows whose sums fit in the registers together. Codes that must be unpacked take some of those.
INLINE int rows_in_registers(int64_t bits) { return bits >= BYTE_BITS ? BYTE_ROWS : PACKED_ROWS; }

// outputs[row] = inputs[row] times the tile, for up to `rows_in_registers` rows.
void multiply_tile(float outputs[][TILE], Buffer inputs, int64_t rows, const Matrix *matrix, const Tile *tile);
