// A tile of integer weights times a few quantised rows: where nearly all of a pass's time goes.
#pragma once

#include "activations.h"

enum { MAX_TILE_ROWS = QUERY_TILE };  // no instruction set has registers for more
// After each group's weights come TILE scales and TILE zero points, in FP16.
enum { GROUP_TRAILER_BYTES = 2 * TILE * sizeof(Half) };

typedef struct {
    const uint8_t *weights;
    const uint8_t *ahead;  // what to prefetch meanwhile
    int64_t pace;          // the bytes by which `ahead` moves for each cache line of weights
} Tile;

// sums[row] = inputs[row] times the tile, for up to BYTE_ROWS or NIBBLE_ROWS rows.
void multiply_tile(float sums[][TILE], Buffer inputs, int64_t rows, const Matrix *matrix, const Tile *tile);
