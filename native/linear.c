// Shares a matrix's tiles out between the threads.
#include "linear.h"

#include "halves.h"
#include "pool.h"
#include "quantise.h"
#include "tile.h"

enum { PREFETCH_BYTES = 2048 };
// The rows of one task. More of them would push each other out of the cache between two tiles.
enum { MAX_TASK_ROWS = 96 };
enum { NIBBLE_BITS = 4, HALF_BITS = 16 };

typedef struct {
    const Workspace *space;
    const Matrix *matrix;
    Buffer inputs;
    Buffer outputs;
    Write write;
    int64_t rows;
    int64_t task_rows;
    int64_t tiles;
    int64_t tile_bytes;
} Product;

static int64_t group_bytes(const Matrix *matrix) {
    int64_t padded = round_up(matrix->group_size, matrix->block_size);
    return (TILE * padded * matrix->bits / __CHAR_BIT__) + GROUP_TRAILER_BYTES;
}

static int64_t tile_bytes(const Matrix *matrix) {
    if (matrix->bits == HALF_BITS) {
        return TILE * matrix->inputs * (int64_t)sizeof(Half);
    }
    return matrix->inputs / matrix->group_size * group_bytes(matrix);
}

static void quantise_task(const void *context, int64_t row, int thread) {
    const Product *product = context;
    const Workspace *space = product->space;
    uint8_t *to = (uint8_t *)row_of(space->quantised, row);
    quantise_row(to, row_of(product->inputs, row), product->matrix, row_of(space->scratch, thread));
}

// Another core may have read them last. Taking them back now overlaps with the arithmetic.
static void prefetch_outputs(const Product *product, int64_t first_row, int64_t rows, int64_t column) {
    for (int64_t row = first_row; row < first_row + rows; row++) {
        UNROLL for (unsigned i = 0; i < TILE; i += CACHE_LINE / sizeof(float)) {
            __builtin_prefetch(row_of(product->outputs, row) + column + i, 1);
        }
    }
}

static void write_sums(const Product *product, float sums[][TILE], int64_t first_row, int64_t rows, int64_t column) {
    const float *bias = product->matrix->bias;
    for (int64_t row = 0; row < rows; row++) {
        float *to = row_of(product->outputs, first_row + row) + column;
        UNROLL for (int i = 0; i < TILE; i += LANES) {
            Floats values = load(sums[row] + i);
            if (bias) {
                values += load(bias + column + i);
            }
            store(to + i, product->write == ADD ? load(to + i) + values : values);
        }
    }
}

static int rows_in_registers(const Matrix *matrix) {
    if (matrix->bits == HALF_BITS) {
        return QUERY_TILE;
    }
    return matrix->bits == NIBBLE_BITS ? NIBBLE_ROWS : BYTE_ROWS;
}

// One tile, for the task's rows. If those do not fit in the registers, it takes several rounds over the cached tile.
static void multiply_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const Product *product = context;
    const Matrix *matrix = product->matrix;
    int64_t index = task % product->tiles;
    const uint8_t *weights = matrix->tiles + (index * product->tile_bytes);
    int64_t row = task / product->tiles * product->task_rows;
    int64_t end = min(row + product->task_rows, product->rows);
    int64_t rounds = divide_up(end - row, rows_in_registers(matrix));
    for (int64_t round = 0; round < rounds; round++) {
        _Alignas(CACHE_LINE) float sums[MAX_TILE_ROWS][TILE];
        int64_t rows = divide_up(end - row, rounds - round);
        Tile tile = {weights, weights + PREFETCH_BYTES, CACHE_LINE};
        if (rounds > 1) {  // each fetches a part of the next tile, so that memory never rests
            tile.ahead = weights + product->tile_bytes + (product->tile_bytes * round / rounds);
            tile.pace = divide_up(CACHE_LINE, rounds);
        }
        prefetch_outputs(product, row, rows, index * TILE);
        if (matrix->bits == HALF_BITS) {
            Panel panel = {(const Half *)weights, matrix->inputs, (const Half *)(weights + PREFETCH_BYTES)};
            multiply_panel((Buffer){sums[0], TILE}, from_row(product->inputs, row), rows, &panel, false);
        } else {
            multiply_tile(sums, from_row(product->space->quantised, row), rows, matrix, &tile);
        }
        write_sums(product, sums, row, rows, index * TILE);
        row += rows;
    }
}

void linear(const Workspace *space, Buffer outputs, Buffer inputs, int64_t rows, Linear weights, Write write) {
    int64_t row_blocks = divide_up(rows, MAX_TASK_ROWS);
    // In order, since a part's last tile can run on into the next part's columns.
    for (const Matrix *matrix = weights.parts; matrix < weights.parts + weights.count; matrix++) {
        Product product = {
            .space = space,
            .matrix = matrix,
            .inputs = inputs,
            .outputs = outputs,
            .write = write,
            .rows = rows,
            .task_rows = round_up(divide_up(rows, row_blocks), rows_in_registers(matrix)),
            .tiles = divide_up(matrix->outputs, TILE),
            .tile_bytes = tile_bytes(matrix),
        };
        if (matrix->bits != HALF_BITS) {
            for_each_row(space->pool, rows, matrix->inputs, quantise_task, &product);
        }
        parallel_for(space->pool, divide_up(rows, product.task_rows) * product.tiles, multiply_task, &product);
        outputs.data += matrix->outputs;
    }
}

void read_weights(float *to, const Matrix *matrix, int64_t output) {
    const int bits = (int)matrix->bits;
    const int word_bits = sizeof(uint32_t) * __CHAR_BIT__;
    const int64_t place = output % TILE;
    const uint8_t *group = matrix->tiles + (output / TILE * tile_bytes(matrix));
    for (int64_t start = 0; start < matrix->inputs; start += matrix->group_size) {
        const uint32_t *words = (const uint32_t *)group + place;
        group += group_bytes(matrix);
        const Half *trailer = (const Half *)(group - GROUP_TRAILER_BYTES) + (place / LANES * LANES);
        float scale = load_halves(trailer)[place % LANES];
        float zero_point = load_halves(trailer + TILE)[place % LANES];
        for (int64_t i = 0; i < matrix->group_size; i++) {
            uint32_t weight = (words[i * bits / word_bits * TILE] >> (i * bits % word_bits)) & ((1U << bits) - 1);
            to[start + i] = ((float)weight - zero_point) * scale;
        }
    }
}
