// A lane holds one output, so no sum crosses lanes, and a row's sum has one order whatever rows are beside it.
#include "tile.h"

#include "quantise.h"

enum { NIBBLE_BITS = 4, BYTE_BITS = 8 };
enum { LOW_NIBBLES = 0x0F0F0F0F, LOW_BYTES = 0x00FF00FF };
enum { TILE_LINE_BYTES = TILE_VECTORS * VECTOR_BYTES };  // one word of weights for each output

typedef Ints Dots[MAX_TILE_ROWS][TILE_VECTORS];

typedef struct {
    Tile tile;
    const uint8_t *inputs;  // of the first row
    int64_t stride;
} Cursor;

INLINE const void *input_of(const Cursor *at, int row) { return at->inputs + (row * at->stride); }

INLINE void prefetch_lines(Cursor *at, int bytes) {
    UNROLL for (int line = 0; line < bytes / CACHE_LINE; line++) {
        __builtin_prefetch(at->tile.ahead);
        at->tile.ahead += at->tile.pace;
    }
}

// A word holds more weights than one instruction takes, unless they are bytes and so are the inputs.
INLINE int parts_in_word(int bits) { return bits == NIBBLE_BITS || HAS_WIDE_INPUTS ? 2 : 1; }

INLINE Bits part_of_word(Bits words, int bits, int part) {
    if (parts_in_word(bits) == 1) {
        return words;
    }
    return (words >> (part * bits)) & (bits == NIBBLE_BITS ? LOW_NIBBLES : LOW_BYTES);
}

INLINE void add_word(Dots dots, Cursor *at, const int rows, const int bits) {
    const Bits *words = (const Bits *)at->tile.weights;
    prefetch_lines(at, TILE_LINE_BYTES);
    UNROLL for (int part = 0; part < parts_in_word(bits); part++) {
        Bits weights[TILE_VECTORS];
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { weights[v] = part_of_word(words[v], bits, part); }
        UNROLL for (int row = 0; row < rows; row++) {
            Ints inputs = (Ints){0} + *(const int32_t *)input_of(at, row);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                dots[row][v] = bits == NIBBLE_BITS ? dot_nibbles(dots[row][v], weights[v], inputs)
                                                   : dot_bytes(dots[row][v], weights[v], inputs);
            }
        }
        at->inputs += sizeof(int32_t);
    }
    at->tile.weights += TILE_LINE_BYTES;
}

INLINE void add_step(Dots dots, Cursor *at, const int rows, const int bits) {
    const int words = INPUT_STEP * bits / BYTE_BITS / (int)sizeof(int32_t);
    UNROLL for (int word = 0; word < words; word++) { add_word(dots, at, rows, bits); }
}

// Integer sums over one block, which join the group's at the block's scale.
INLINE void add_block(Floats group[][TILE_VECTORS], Cursor *at, int64_t size, const int rows, const int bits) {
    Dots dots;
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { dots[row][v] = (Ints){0}; }
    }
    if (bits == BYTE_BITS && HAS_WIDE_INPUTS) {
        for (int64_t done = 0; done < size; done += INPUT_STEP) {
            add_step(dots, at, rows, bits);
        }
    } else {  // a block of bytes has one step or two, and a loop that short costs a tenth of the time
        add_step(dots, at, rows, bits);
        if (size > INPUT_STEP) {
            add_step(dots, at, rows, bits);
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        Floats scale = splat(*(const float *)input_of(at, row));
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
            Ints dot = bits == NIBBLE_BITS ? finish_nibbles(dots[row][v]) : dots[row][v];
            group[row][v] = multiply_add(to_floats(dot), scale, group[row][v]);
        }
    }
    at->inputs += sizeof(float);
}

INLINE void add_group(float sums[][TILE], Cursor *at, const Matrix *matrix, const int rows, const int bits) {
    Floats group[MAX_TILE_ROWS][TILE_VECTORS];
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { group[row][v] = splat(0.0F); }
    }
    for (int64_t done = 0; done < matrix->group_size; done += matrix->block_size) {
        add_block(group, at, matrix->block_size, rows, bits);
    }
    const Half *trailer = (const Half *)at->tile.weights;
    prefetch_lines(at, GROUP_TRAILER_BYTES);
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Floats scale = load_halves(trailer + (v * LANES));
        Floats zero_point = load_halves(trailer + TILE + (v * LANES));
        UNROLL for (int row = 0; row < rows; row++) {
            Floats input_sum = splat(*(const float *)input_of(at, row));
            Floats centred = multiply_add(-zero_point, input_sum, group[row][v]);
            float *sum = sums[row] + (v * LANES);
            store(sum, multiply_add(centred, scale, load(sum)));
        }
    }
    at->tile.weights += GROUP_TRAILER_BYTES;
    at->inputs += sizeof(float);
}

// `rows` and `bits` are constants wherever this is inlined, so that the sums stay in registers.
INLINE void multiply_rows(float sums[][TILE], Cursor at, Matrix matrix, const int rows, const int bits) {
    UNROLL for (int row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { store(sums[row] + (v * LANES), splat(0.0F)); }
    }
    for (int64_t done = 0; done < matrix.inputs; done += matrix.group_size) {
        add_group(sums, &at, &matrix, rows, bits);
    }
}

void multiply_tile(float sums[][TILE], Buffer inputs, int64_t rows, const Matrix *matrix, const Tile *tile) {
    Cursor at = {*tile, (const uint8_t *)inputs.data, inputs.stride * (int64_t)sizeof(float)};
    // Unrolled, these make one version for each row count.
    UNROLL for (int count = 1; count <= NIBBLE_ROWS; count++) {
        if (rows == count && matrix->bits == NIBBLE_BITS) {
            multiply_rows(sums, at, *matrix, count, NIBBLE_BITS);
        }
    }
    UNROLL for (int count = 1; count <= BYTE_ROWS; count++) {
        if (rows == count && matrix->bits == BYTE_BITS) {
            multiply_rows(sums, at, *matrix, count, BYTE_BITS);
        }
    }
}
