#include "halves.h"

// `rows` is a constant wherever this is inlined, so that the sums stay in registers.
INLINE void multiply_rows(Buffer sums, Buffer inputs, const int rows, Panel panel) {
    Floats totals[MAX_TILE_ROWS][TILE_VECTORS];
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { totals[row][v] = splat(0.0F); }
    }
    for (int64_t line = 0; line < panel.depth; line++) {
        prefetch_stream(panel.ahead + (line * TILE));
        Floats values[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            values[v] = load_halves(panel.values + (line * TILE) + (v * LANES));
        }
        UNROLL for (int row = 0; row < rows; row++) {
            Floats input = splat(row_of(inputs, row)[line]);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                totals[row][v] = multiply_add(input, values[v], totals[row][v]);
            }
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { store(row_of(sums, row) + (v * LANES), totals[row][v]); }
    }
}

void multiply_panel(Buffer sums, Buffer inputs, int64_t rows, const Panel *panel) {
    // Unrolled, this makes one version for each row count.
    UNROLL for (int count = 1; count <= BYTE_ROWS; count++) {
        if (rows == count) {
            multiply_rows(sums, inputs, count, *panel);
        }
    }
}
