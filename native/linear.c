// Shares a matrix's tiles out between the threads.
#include "linear.h"

#include "halves.h"
#include "pool.h"
#include "quantise.h"
#include "tile.h"

// How far ahead weights are fetched. It must cover the memory's latency under load, but so much of each thread's first
// tile is never prefetched. Cores with narrower vectors read more slowly, and do better with less.
#ifdef ISA_AVX512_VNNI
enum { PREFETCH_BYTES = 8192 };
#else
enum { PREFETCH_BYTES = 2048 };
#endif

typedef struct {
    const Workspace *space;
    const LinearOp *op;
    RowWork before;
    Buffer inputs;
    Buffer outputs;
    int64_t rows;
    int64_t task_rows;
    int64_t tiles;
    const int32_t *chosen_tiles;  // null for all of them
    const Group *groups;          // null unless the rows are pairs
} Product;

static void prepare_row(const void *context, int64_t row, int thread) {
    const Product *product = context;
    const Workspace *space = product->space;
    if (product->before.task) {
        product->before.task(&product->before.job, row, thread);
    }
    if (product->op->matrix.bits != HALF_BITS) {
        uint8_t *to = (uint8_t *)row_of(space->quantised, row);
        quantise_row(to, row_of(product->inputs, row), product->op, row_of(space->scratch, thread));
    }
}

// One tile of outputs.
typedef struct {
    const uint8_t *weights;
    const float *biases;  // or null
    int64_t column;
    int64_t count;  // TILE, but for a matrix's last tile
} Columns;

// Another core may have read them last. Taking them back now overlaps with the arithmetic.
static void prefetch_outputs(const Product *product, Columns columns, int64_t first_row, int64_t rows) {
    for (int64_t row = first_row; row < first_row + rows; row++) {
        prefetch_floats(row_of(product->outputs, row) + columns.column, TILE);
    }
}

INLINE void write_sums_of(const LinearOp *op, Buffer to, float sums[][TILE], int64_t rows, const float *biases,
                          int64_t count) {
    const float scale = op->scale;
    const bool adds = op->adds != 0;
    for (int64_t i = 0; i < count; i += LANES) {
        Floats bias = biases ? load_padded(biases, i, count, 0.0F) : splat(0.0F);
        for (int64_t row = 0; row < rows; row++) {
            float *output = row_of(to, row);
            Floats values = (load(sums[row] + i) + bias) * scale;
            store_within(output, i, count, adds ? load(output + i) + values : values);
        }
    }
}

INLINE void write_sums(const Product *product, Columns columns, float sums[][TILE], int64_t first_row, int64_t rows) {
    Buffer to = {row_of(product->outputs, first_row) + columns.column, product->outputs.stride};
    if (columns.count == TILE) {  // as a constant, it leaves no check in the loop
        write_sums_of(product->op, to, sums, rows, columns.biases, TILE);
    } else {
        write_sums_of(product->op, to, sums, rows, columns.biases, columns.count);
    }
}

// The widest rounds keep their integer sums in the registers, but some float ones in memory. That pays where it saves
// one of a few rounds. A prefill takes as many rows as a strip does, whose sums all fit.
static int64_t round_rows(const Matrix *matrix, int64_t rows) {
    int64_t most = rows_in_registers(matrix->bits);
    return rows > 2 * most ? min(most, STRIP_ROWS) : most;
}

// Rows that do not fit in the registers take several rounds over the cached tile.
static void multiply_in_rounds(const Product *product, Columns columns, int64_t row, int64_t end) {
    const Matrix *matrix = &product->op->matrix;
    const uint8_t *weights = columns.weights;
    int64_t rounds = divide_up(end - row, round_rows(matrix, end - row));
    for (int64_t round = 0; round < rounds; round++) {
        _Alignas(CACHE_LINE) float sums[MAX_TILE_ROWS][TILE];
        int64_t rows = divide_up(end - row, rounds - round);
        Tile tile = {weights, weights + PREFETCH_BYTES, CACHE_LINE};
        if (rounds > 1) {  // each fetches a part of the next tile, so that memory never rests
            tile.ahead = weights + matrix->tile_bytes + (matrix->tile_bytes * round / rounds);
            tile.pace = divide_up(CACHE_LINE, rounds);
        }
        prefetch_outputs(product, columns, row, rows);
        if (matrix->bits == HALF_BITS) {
            Panel panel = {(const Half *)weights, matrix->inputs, (const Half *)(weights + PREFETCH_BYTES)};
            multiply_panel((Buffer){sums[0], TILE}, from_row(product->inputs, row), rows, &panel);
        } else {
            multiply_tile(sums, from_row(product->space->quantised, row), rows, matrix, &tile);
        }
        write_sums(product, columns, sums, row, rows);
        row += rows;
    }
}

static void multiply_in_strips(const Product *product, Columns columns, int64_t row, int64_t rows) {
    _Alignas(CACHE_LINE) float sums[MAX_TASK_ROWS][TILE];
    prefetch_outputs(product, columns, row, rows);
    multiply_strips(sums, from_row(product->space->quantised, row), rows, &product->op->matrix, columns.weights);
    write_sums(product, columns, sums, row, rows);
}

static Group rows_of_task(const Product *product, int64_t task) {
    int64_t index = task / product->tiles;
    if (product->groups) {
        return product->groups[index];
    }
    int64_t first = index * product->task_rows;
    return (Group){0, (int32_t)first, (int32_t)min(product->task_rows, product->rows - first)};
}

// One tile, for the task's rows.
static void multiply_task(const void *context, int64_t task, int thread) {
    (void)thread;
    const Product *product = context;
    const Matrix *matrix = &product->op->matrix;
    const float *bias = product->op->bias;
    int64_t index = task % product->tiles;
    Group group = rows_of_task(product, task);
    int64_t stored = product->chosen_tiles ? product->chosen_tiles[index] : index;
    Columns columns = {
        .weights = matrix->tiles + (((group.expert * product->tiles) + stored) * matrix->tile_bytes),
        .biases = bias ? bias + (group.expert * matrix->outputs) + (stored * TILE) : 0,
        .column = index * TILE,
        .count = min(TILE, matrix->outputs - (index * TILE)),
    };
    int64_t strip_rows = 0;
    if (group.count >= LEAST_STRIP_ROWS && has_strips(matrix)) {
        strip_rows = group.count / STRIP_ROWS * STRIP_ROWS;
        multiply_in_strips(product, columns, group.first, strip_rows);
    }
    multiply_in_rounds(product, columns, group.first + strip_rows, group.first + group.count);
}

void linear(const Pass *pass, const LinearOp *op, RowWork before) {
    const Matrix *matrix = &op->matrix;
    Pool *pool = pass->space->pool;
    int64_t rows = pass->row_count;
    if (!rows) {
        return;
    }
    int64_t row_step = has_strips(matrix) ? STRIP_ROWS : round_rows(matrix, rows);
    Product product = {
        .space = pass->space,
        .op = op,
        .before = before,
        .inputs = buffer_of(pass, op->x),
        .outputs = buffer_of(pass, op->output),
        .rows = rows,
        .task_rows = round_up(divide_up(rows, divide_up(rows, MAX_TASK_ROWS)), row_step),
        .tiles = divide_up(matrix->outputs, TILE),
        .groups = pass->has_pairs ? pass->space->groups : 0,
    };
    if (op->is_lm_head && pass->batch->logit_tiles) {
        product.chosen_tiles = pass->batch->logit_tiles;
        product.tiles = pass->batch->logit_tile_count;
    }
    if (before.task || matrix->bits != HALF_BITS) {
        for_each_row(pool, rows, matrix->inputs, prepare_row, &product);
    }
    int64_t groups = pass->has_pairs ? pass->batch->group_count : divide_up(rows, product.task_rows);
    parallel_for(pool, groups * product.tiles, multiply_task, &product);
}

// The levels of one output's group, as floats. Returns where the group's steps end.
static const uint8_t *read_levels(float *to, const Matrix *matrix, const uint8_t *steps, int vector, int lane) {
    int64_t step_bytes = matrix->bits * VECTOR_BYTES;
    for (int64_t start = 0; start < matrix->group_size; start += QUAD_INPUTS) {
        const uint8_t *step = steps + (start / INPUT_STEP * step_bytes);
        uint32_t codes = read_quad(step, (int)matrix->bits, (int)(start % INPUT_STEP / QUAD_INPUTS), vector)[lane];
        for (int64_t i = start; i < min(start + QUAD_INPUTS, matrix->group_size); i++) {
            uint8_t code = (uint8_t)codes;
            to[i] = (float)(matrix->has_table ? matrix->table[code] : code) - level_bias(matrix);
            codes >>= BYTE_BITS;
        }
    }
    return steps + (divide_up(matrix->group_size, INPUT_STEP) * step_bytes);
}

void read_weights(float *to, const Matrix *matrix, int64_t output) {
    const int vector = (int)(output % TILE / LANES);
    const int lane = (int)(output % LANES);
    const uint8_t *from = matrix->tiles + (output / TILE * matrix->tile_bytes);
    if (matrix->bits == HALF_BITS) {
        for (int64_t i = 0; i < matrix->inputs; i++) {
            to[i] = load_halves((const Half *)from + (i * TILE) + (vector * LANES))[lane];
        }
        return;
    }
    const uint8_t *header = 0;
    for (int64_t start = 0; start < matrix->inputs; start += matrix->group_size) {
        if (start % super_group_size(matrix) == 0) {
            header = from;
            from += super_header_bytes(matrix);
        }
        Affine affine;
        from = read_levels(to + start, matrix, from, vector, lane);
        from = read_affine(&affine, matrix, from, header);
        for (int64_t i = start; i < start + matrix->group_size; i++) {
            to[i] = (to[i] * affine.scales[vector][lane]) - affine.offsets[vector][lane];
        }
    }
}
