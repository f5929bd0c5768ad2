// A lane holds one output, so no sum crosses lanes, and a row's sum has one order whatever rows are beside it.
#include "tile.h"

#include "quantise.h"

enum { FIVE_BITS = 5, SIX_BITS = 6, LOW_BYTES = 0x00FF00FF };
enum { UNPACKED_STEP_BYTES = INPUT_STEP * TILE };

// These are constants wherever the functions below are inlined, so that the sums stay in registers.
typedef struct {
    int rows;
    int bits;
    bool has_table;
    bool has_byte_levels;
    bool has_small_groups;
    bool is_unpacked;  // the weights are a strip: each group's levels as bytes, and then its `Affine`
} Version;

typedef Ints Dots[MAX_TILE_ROWS][TILE_VECTORS];
typedef Floats Sums[MAX_TILE_ROWS][TILE_VECTORS];

#define FOR_EACH_SUM(row, v) \
    UNROLL for (int row = 0; row < version.rows; row++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)

typedef struct {
    Tile tile;
    const uint8_t *inputs;  // of the first row
    int64_t stride;
    const uint8_t *header;  // of the super group
    const Matrix *matrix;
} Cursor;

INLINE const void *input_of(const Cursor *at, int row) { return at->inputs + (row * at->stride); }

// Moves on by so many bytes of weights, and prefetches as many cache lines. The last may be half a line.
INLINE void advance(Cursor *at, const int bytes) {
    UNROLL for (int line = 0; line * CACHE_LINE < bytes; line++) {
        prefetch_stream(at->tile.ahead);
        at->tile.ahead += (uint64_t)at->tile.pace / (CACHE_LINE / min(bytes - (line * CACHE_LINE), CACHE_LINE));
    }
    at->tile.weights += bytes;
}

INLINE bool has_nibble_levels(Version version) { return version.bits == NIBBLE_BITS && !version.has_table; }

INLINE Bits read_levels(const Cursor *at, int quad, int v, Version version) {
    Bits codes = read_quad(at->tile.weights, version.is_unpacked ? BYTE_BITS : version.bits, quad, v);
    return version.has_table ? look_up(at->matrix->table, codes) : codes;
}

INLINE Ints input_quad(const Cursor *at, int row, int index) {
    return (Ints){0} + ((const int32_t *)input_of(at, row))[index];
}

INLINE void add_quad(Dots dots, Cursor *at, int quad, Version version) {
    Bits levels[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) { levels[v] = read_levels(at, quad, v, version); }
    // Wide inputs take a quad's even bytes, and then its odd ones.
    const bool is_wide = HAS_WIDE_INPUTS && version.has_byte_levels;
    UNROLL for (int part = 0; part < 1 + is_wide; part++) {
        UNROLL for (int row = 0; row < version.rows; row++) {
            Ints inputs = input_quad(at, row, 0);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                Bits taken = is_wide ? (levels[v] >> (part * BYTE_BITS)) & LOW_BYTES : levels[v];
                dots[row][v] = version.has_byte_levels ? dot_bytes(dots[row][v], taken, inputs)
                                                       : dot_small_bytes(dots[row][v], taken, inputs);
            }
        }
        at->inputs += sizeof(int32_t);
    }
}

// Narrow sums hold only two quads of five or six bits. Widening them costs a product, so the two share it.
INLINE void add_two_quads(Dots dots, Cursor *at, int quad, Version version) {
    Bits levels[2][TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        levels[0][v] = read_levels(at, quad, v, version);
        levels[1][v] = read_levels(at, quad + 1, v, version);
    }
    FOR_EACH_SUM(row, v) {
        Ints narrow = dot_small_bytes((Ints){0}, levels[0][v], input_quad(at, row, 0));
        narrow = dot_small_bytes(narrow, levels[1][v], input_quad(at, row, 1));
        dots[row][v] = in_order(dots[row][v] + widen_sums(narrow));
    }
    at->inputs += 2 * sizeof(int32_t);
}

INLINE void add_step(Dots dots, Cursor *at, Version version) {
    const int quads = INPUT_STEP / QUAD_INPUTS;
    if (HAS_WIDE_INPUTS && !version.has_byte_levels && !has_nibble_levels(version)) {
        UNROLL for (int quad = 0; quad < quads; quad += 2) { add_two_quads(dots, at, quad, version); }
    } else {
        UNROLL for (int quad = 0; quad < quads; quad++) { add_quad(dots, at, quad, version); }
    }
    if (version.is_unpacked) {
        at->tile.weights += UNPACKED_STEP_BYTES;
    } else {
        advance(at, version.bits * VECTOR_BYTES);
    }
}

// The integer sums over one block.
INLINE void multiply_block(Dots dots, Cursor *at, Version version) {
    int64_t size = at->matrix->block_size;
    FOR_EACH_SUM(row, v) { dots[row][v] = (Ints){0}; }
    if (HAS_WIDE_INPUTS && version.has_byte_levels && !version.has_small_groups) {
        for (int64_t done = 0; done < size; done += INPUT_STEP) {
            add_step(dots, at, version);
        }
    } else {  // the block has one step or two, and a loop that short costs a tenth of the time
        add_step(dots, at, version);
        if (size > INPUT_STEP) {
            add_step(dots, at, version);
        }
    }
    if (has_nibble_levels(version)) {
        FOR_EACH_SUM(row, v) { dots[row][v] = widen_sums(dots[row][v]); }
    }
}

INLINE Floats input_float(const Cursor *at, int row, int index) {
    return splat(((const float *)input_of(at, row))[index]);
}

// Reads the scales and offsets that end a group.
INLINE Affine end_group(Cursor *at, Version version) {
    Affine affine;
    if (version.is_unpacked) {
        affine = *(const Affine *)at->tile.weights;
        at->tile.weights += sizeof(Affine);
        prefetch_stream(at->tile.ahead);
        at->tile.ahead += at->tile.pace;
        return affine;
    }
    const uint8_t *end = read_affine(&affine, at->matrix, at->tile.weights, at->header);
    UNROLL for (int line = 0; line < 2 * TILE_HALF_BYTES / CACHE_LINE; line++) {
        prefetch_stream(at->tile.ahead + (line * at->tile.pace));
    }
    at->tile.ahead += (uint64_t)at->tile.pace * (end - at->tile.weights) / CACHE_LINE;
    at->tile.weights = end;
    return affine;
}

// It ends in as few float operations as it can, since they are a fifth of its work.
INLINE void add_small_group(Sums sums, Cursor *at, Version version) {
    Dots dots;
    multiply_block(dots, at, version);
    Affine affine = end_group(at, version);
    if (has_group_offsets(at->matrix)) {
        FOR_EACH_SUM(row, v) {
            Floats product = to_floats(dots[row][v]) * input_float(at, row, 0);
            Floats scaled = multiply_add(product, affine.scales[v], sums[row][v]);
            sums[row][v] = multiply_add(-affine.offsets[v], input_float(at, row, 1), scaled);
        }
    } else {
        FOR_EACH_SUM(row, v) {
            Floats centred = multiply_add(to_floats(dots[row][v]), input_float(at, row, 0), input_float(at, row, 1));
            sums[row][v] = multiply_add(centred, affine.scales[v], sums[row][v]);
        }
    }
    at->inputs += 2 * sizeof(float);
}

INLINE void add_group(Sums sums, Cursor *at, Version version) {
    Sums group;
    FOR_EACH_SUM(row, v) { group[row][v] = splat(0.0F); }
    for (int64_t done = 0; done < at->matrix->group_size; done += at->matrix->block_size) {
        Dots dots;
        multiply_block(dots, at, version);
        FOR_EACH_SUM(row, v) {
            group[row][v] = multiply_add(to_floats(dots[row][v]), input_float(at, row, 0), group[row][v]);
        }
        at->inputs += sizeof(float);
    }
    Affine affine = end_group(at, version);
    if (has_group_offsets(at->matrix)) {
        FOR_EACH_SUM(row, v) {
            Floats scaled = multiply_add(group[row][v], affine.scales[v], sums[row][v]);
            sums[row][v] = multiply_add(-affine.offsets[v], input_float(at, row, 0), scaled);
        }
    } else {
        FOR_EACH_SUM(row, v) {
            sums[row][v] = multiply_add(group[row][v] + input_float(at, row, 0), affine.scales[v], sums[row][v]);
        }
    }
    at->inputs += sizeof(float);
}

INLINE void add_groups(Sums sums, Cursor *at, int64_t inputs, Version version) {
    for (int64_t left = inputs; left > 0; left -= at->matrix->group_size) {
        if (version.has_small_groups) {
            add_small_group(sums, at, version);
        } else {
            add_group(sums, at, version);
        }
    }
}

// ---- A few rows, which read the tile as it is stored ----

INLINE void multiply_rows(Sums sums, Cursor at, Version version) {
    const Matrix *matrix = at.matrix;
    FOR_EACH_SUM(row, v) { sums[row][v] = splat(0.0F); }
    for (int64_t start = 0; start < matrix->inputs; start += super_group_size(matrix)) {
        at.header = at.tile.weights;
        for (int64_t left = super_header_bytes(matrix); left > 0; left -= TILE_HALF_BYTES) {
            advance(&at, TILE_HALF_BYTES);
        }
        add_groups(sums, &at, super_group_size(matrix), version);
    }
}

// Unrolled, this makes the versions for each row count.
INLINE void multiply_codes(Sums sums, Cursor at, int64_t rows, const int bits, const bool has_table,
                           const bool has_byte_levels) {
    UNROLL for (int count = 1; count <= rows_in_registers(bits); count++) {
        if (rows == count && has_small_groups(at.matrix)) {
            multiply_rows(sums, at, (Version){count, bits, has_table, has_byte_levels, true, false});
        } else if (rows == count) {
            multiply_rows(sums, at, (Version){count, bits, has_table, has_byte_levels, false, false});
        }
    }
}

void multiply_tile(float outputs[restrict][TILE], Buffer inputs, int64_t rows, const Matrix *matrix, const Tile *tile) {
    Floats(*sums)[TILE_VECTORS] = (void *)outputs;
    Cursor at = {*tile, (const uint8_t *)inputs.data, inputs.stride * (int64_t)sizeof(float), 0, matrix};
    const bool takes_bytes_alike = !HAS_WIDE_INPUTS && !BYTE_LEVEL_BIAS;  // then one version serves every table
    if (matrix->has_table && (matrix->has_byte_levels || takes_bytes_alike)) {
        multiply_codes(sums, at, rows, NIBBLE_BITS, true, true);
    } else if (matrix->has_table) {
        multiply_codes(sums, at, rows, NIBBLE_BITS, true, false);
    } else if (matrix->bits == NIBBLE_BITS) {
        multiply_codes(sums, at, rows, NIBBLE_BITS, false, false);
    } else if (matrix->bits == FIVE_BITS) {
        multiply_codes(sums, at, rows, FIVE_BITS, false, false);
    } else if (matrix->bits == SIX_BITS) {
        multiply_codes(sums, at, rows, SIX_BITS, false, false);
    } else {
        multiply_codes(sums, at, rows, BYTE_BITS, false, true);
    }
}

// ---- Many rows, which share the unpacking. Their arithmetic is the same, and so are their bits ----

enum { STRIP_BYTES = STRIP_INPUTS / INPUT_STEP * (UNPACKED_STEP_BYTES + sizeof(Affine)) };

// Returns where the stored strip ends.
INLINE const uint8_t *unpack_as(Bits *restrict to, const uint8_t *from, int64_t inputs, const Matrix *matrix,
                                const int bits, const bool has_table) {
    const uint8_t *header = 0;
    for (int64_t start = 0; start < inputs; start += matrix->group_size) {
        if (start % SUPER_GROUP == 0) {
            header = from;
            from += super_header_bytes(matrix);
        }
        for (int64_t left = matrix->group_size; left > 0; left -= INPUT_STEP) {
            UNROLL for (int quad = 0; quad < INPUT_STEP / QUAD_INPUTS; quad++) {
                UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                    Bits codes = read_quad(from, bits, quad, v);
                    *to++ = has_table ? look_up(matrix->table, codes) : codes;
                }
            }
            from += bits * VECTOR_BYTES;
        }
        from = read_affine((Affine *)to, matrix, from, header);
        to += sizeof(Affine) / sizeof(Bits);
    }
    return from;
}

static const uint8_t *unpack(Bits *to, const uint8_t *from, int64_t inputs, const Matrix *matrix) {
    if (matrix->has_table) {
        return unpack_as(to, from, inputs, matrix, NIBBLE_BITS, true);
    }
    switch (matrix->bits) {
        case NIBBLE_BITS:
            return unpack_as(to, from, inputs, matrix, NIBBLE_BITS, false);
        case FIVE_BITS:
            return unpack_as(to, from, inputs, matrix, FIVE_BITS, false);
        case SIX_BITS:
            return unpack_as(to, from, inputs, matrix, SIX_BITS, false);
        default:
            return unpack_as(to, from, inputs, matrix, BYTE_BITS, false);
    }
}

// Adds a strip to the sums of one round of rows. `bits` now only says which product the levels need.
INLINE void add_strip_as(Sums stored, Cursor *cursor, int64_t inputs, const int bits) {
    const Version version = {STRIP_ROWS, bits, false, bits == BYTE_BITS, true, true};
    Cursor at = *cursor;
    Sums sums;
    FOR_EACH_SUM(row, v) { sums[row][v] = stored[row][v]; }
    add_groups(sums, &at, inputs, version);
    FOR_EACH_SUM(row, v) { stored[row][v] = sums[row][v]; }
    *cursor = at;
}

static void add_strip(Sums sums, Cursor *at, int64_t inputs) {
    const Matrix *matrix = at->matrix;
    if (matrix->has_byte_levels) {
        add_strip_as(sums, at, inputs, BYTE_BITS);
    } else if (matrix->bits == NIBBLE_BITS && !matrix->has_table) {
        add_strip_as(sums, at, inputs, NIBBLE_BITS);
    } else {
        add_strip_as(sums, at, inputs, SIX_BITS);
    }
}

void multiply_strips(float outputs[restrict][TILE], Buffer inputs, int64_t rows, const Matrix *matrix,
                     const uint8_t *weights) {
    _Alignas(CACHE_LINE) uint8_t strip[STRIP_BYTES];
    Floats(*sums)[TILE_VECTORS] = (void *)outputs;
    for (int64_t row = 0; row < rows; row++) {
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) { sums[row][v] = splat(0.0F); }
    }
    // Each group of each round prefetches its share of the next strip.
    int64_t pace = divide_up(matrix->tile_bytes * matrix->group_size * STRIP_ROWS, matrix->inputs * rows);
    Cursor at = {{0, 0, pace}, 0, inputs.stride * (int64_t)sizeof(float), 0, matrix};
    int64_t column = 0;  // in the rows' bytes
    for (int64_t start = 0; start < matrix->inputs; start += STRIP_INPUTS) {
        int64_t count = min(STRIP_INPUTS, matrix->inputs - start);
        weights = unpack((Bits *)strip, weights, count, matrix);
        at.tile.ahead = weights;
        for (int64_t row = 0; row < rows; row += STRIP_ROWS) {
            at.tile.weights = strip;
            at.inputs = (const uint8_t *)row_of(inputs, row) + column;
            add_strip(sums + row, &at, count);
        }
        column = at.inputs - (const uint8_t *)row_of(inputs, rows - STRIP_ROWS);
    }
}
