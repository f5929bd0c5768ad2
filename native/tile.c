// A lane holds one output, so no sum crosses lanes, and a row's sum has one order whatever rows are beside it.
#include "tile.h"

#include "quantise.h"

enum { FIVE_BITS = 5, SIX_BITS = 6, LOW_BYTES = 0x00FF00FF };

// These are constants wherever the functions below are inlined, so that the sums stay in registers.
typedef struct {
    int rows;
    int bits;
    bool has_table;
    bool has_byte_levels;
    bool has_small_groups;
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
        __builtin_prefetch(at->tile.ahead);
        at->tile.ahead += (uint64_t)at->tile.pace / (CACHE_LINE / min(bytes - (line * CACHE_LINE), CACHE_LINE));
    }
    at->tile.weights += bytes;
}

INLINE bool has_nibble_levels(Version version) { return version.bits == NIBBLE_BITS && !version.has_table; }

INLINE Ints dot(Ints sums, Bits levels, Ints inputs, Version version) {
    if (version.has_byte_levels) {
        return dot_bytes(sums, levels, inputs);
    }
    return has_nibble_levels(version) ? dot_nibbles(sums, levels, inputs) : dot_small_bytes(sums, levels, inputs);
}

INLINE void add_quad(Dots dots, Cursor *at, int quad, Version version) {
    Bits levels[TILE_VECTORS];
    UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
        Bits codes = read_quad(at->tile.weights, version.bits, quad, v);
        levels[v] = version.has_table ? look_up(at->matrix->table, codes) : codes;
    }
    // Wide inputs take a quad's even bytes, and then its odd ones.
    const bool is_wide = HAS_WIDE_INPUTS && version.has_byte_levels;
    UNROLL for (int part = 0; part < 1 + is_wide; part++) {
        UNROLL for (int row = 0; row < version.rows; row++) {
            Ints inputs = (Ints){0} + *(const int32_t *)input_of(at, row);
            UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
                Bits taken = is_wide ? (levels[v] >> (part * BYTE_BITS)) & LOW_BYTES : levels[v];
                dots[row][v] = dot(dots[row][v], taken, inputs, version);
            }
        }
        at->inputs += sizeof(int32_t);
    }
}

INLINE void add_step(Dots dots, Cursor *at, Version version) {
    UNROLL for (int quad = 0; quad < INPUT_STEP / QUAD_INPUTS; quad++) { add_quad(dots, at, quad, version); }
    advance(at, version.bits * VECTOR_BYTES);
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
        FOR_EACH_SUM(row, v) { dots[row][v] = finish_nibbles(dots[row][v]); }
    }
}

INLINE Floats input_float(const Cursor *at, int row, int index) {
    return splat(((const float *)input_of(at, row))[index]);
}

// Reads the scales and offsets that end a group.
INLINE Affine end_group(Cursor *at) {
    Affine affine;
    const uint8_t *end = read_affine(&affine, at->matrix, at->tile.weights, at->header);
    UNROLL for (int line = 0; line < 2 * TILE_HALF_BYTES / CACHE_LINE; line++) {
        __builtin_prefetch(at->tile.ahead + (line * at->tile.pace));
    }
    at->tile.ahead += (uint64_t)at->tile.pace * (end - at->tile.weights) / CACHE_LINE;
    at->tile.weights = end;
    return affine;
}

// A group of one block, as in every GGUF type. It ends in as few float operations as it can, since they are a fifth
// of its work.
INLINE void add_small_group(Sums sums, Cursor *at, Version version) {
    Dots dots;
    multiply_block(dots, at, version);
    Affine affine = end_group(at);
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
    Affine affine = end_group(at);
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

INLINE void multiply_rows(Sums sums, Cursor at, Version version) {
    const Matrix *matrix = at.matrix;
    FOR_EACH_SUM(row, v) { sums[row][v] = splat(0.0F); }
    for (int64_t start = 0; start < matrix->inputs; start += super_group_size(matrix)) {
        at.header = at.tile.weights;
        for (int64_t left = super_header_bytes(matrix); left > 0; left -= TILE_HALF_BYTES) {
            advance(&at, TILE_HALF_BYTES);
        }
        for (int64_t left = super_group_size(matrix); left > 0; left -= matrix->group_size) {
            if (version.has_small_groups) {
                add_small_group(sums, &at, version);
            } else {
                add_group(sums, &at, version);
            }
        }
    }
}

// Unrolled, this makes the versions for each row count.
INLINE void multiply_codes(Sums sums, Cursor at, int64_t rows, const int bits, const bool has_table,
                           const bool has_byte_levels) {
    bool has_small_groups = at.matrix->group_size <= min(at.matrix->block_size, 2 * INPUT_STEP);
    UNROLL for (int count = 1; count <= rows_in_registers(bits); count++) {
        if (rows == count && has_small_groups) {
            multiply_rows(sums, at, (Version){count, bits, has_table, has_byte_levels, true});
        } else if (rows == count) {
            multiply_rows(sums, at, (Version){count, bits, has_table, has_byte_levels, false});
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
