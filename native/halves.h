// Floats times a tile of FP16 weights.
#pragma once

#include "pass.h"

typedef struct {
    const Half *values;  // `depth` lines of TILE
    int64_t depth;
    const Half *ahead;  // as many lines, to prefetch meanwhile
} Panel;

// sums[row] = inputs[row] times the panel, for up to BYTE_ROWS rows, added up in the order of the panel's lines.
void multiply_panel(Buffer sums, Buffer inputs, int64_t rows, const Panel *panel);
