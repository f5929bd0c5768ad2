// Attention over the paged cache, for chains and trees.
//
// Every sum runs in the order of positions, and its lanes go by position too. A row of a tree therefore gets the
// bits that it would get as the last of a chain, and it never touches a slot that it cannot see.
#include "attention.h"

#include "activations.h"
#include "halves.h"
#include "pool.h"

typedef struct {
    const Pass *pass;
    const AttendOp *op;
    int64_t tiles;  // for each KV head
} Attention;

// Up to QUERY_TILE queries of one sequence and one KV head.
typedef struct {
    const AttendOp *op;
    const Batch *batch;
    KvHead head;
    int64_t count;
    const Row *rows[QUERY_TILE];
    int64_t starts[QUERY_TILE];  // the first position in each one's window
    int64_t ends[QUERY_TILE];    // the position after the last that it sees
    float sinks[QUERY_TILE];
    int64_t base;    // the slot, and later the position, of column 0 of `scores`
    Buffer vectors;  // the queries, and then their outputs
    Buffer scores;
} Queries;

static int64_t first_seen(const AttendOp *op, const Row *row) {
    return max((op->window_ends_at_anchor ? row->anchor : row->position + 1) - op->window, 0);
}

static int64_t end_of_seen(const AttendOp *op, const Row *row) {
    return op->is_causal ? row->position + 1 : row->trunk;
}

// For the slots of `row`'s sequence before `end`.
static void score_keys(const Queries *queries, const Row *row, int64_t end) {
    int64_t size = queries->op->layer.head_size;
    for (int64_t block = queries->base; block < end; block += BLOCK_SIZE) {
        const Half *keys = keys_of(&queries->head, row, block);
        const Half *next = block + BLOCK_SIZE < end ? keys_of(&queries->head, row, block + BLOCK_SIZE)
                                                    : values_of(&queries->head, row, queries->base);
        for (int64_t place = 0; place < min(BLOCK_SIZE, end - block); place += TILE) {
            Panel panel = {keys + (place * size), size, next + (place * size)};
            Buffer scores = {queries->scores.data + (block + place - queries->base), queries->scores.stride};
            multiply_panel(scores, queries->vectors, queries->count, &panel, false);
        }
    }
}

// Turns the scores from `start` to `end` into weights, and returns their sum with the sink's.
static float softmax(float *scores, int64_t start, int64_t end, float sink) {
    int64_t first = start / LANES * LANES;
    for (int64_t i = first; i < start; i++) {
        scores[i] = -__builtin_inff();
    }
    store(scores + end, splat(-__builtin_inff()));
    Floats peaks = splat(sink);
    for (int64_t i = first; i < end; i += LANES) {
        Floats values = load(scores + i);
        peaks = blend(values > peaks, values, peaks);
    }
    float peak = peaks[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) { peak = peaks[lane] > peak ? peaks[lane] : peak; }
    Floats sums = {0};
    for (int64_t i = first; i < end; i += LANES) {
        Floats weights = exponential(load(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    return sum_lanes(sums) + exponential(splat(sink - peak))[0];
}

static float weigh_positions(const Queries *queries, int64_t query) {
    const Row *row = queries->rows[query];
    float *scores = row_of(queries->scores, query);
    int64_t base = queries->base;
    int64_t start = queries->starts[query];
    for (int64_t position = max(start, row->trunk); position <= row->position; position++) {
        scores[position - base] = scores[slot_at(queries->batch, row, position) - base];
    }
    if (queries->op->softcap > 0) {
        apply_softcap(scores + (start - base), queries->ends[query] - start, queries->op->softcap);
    }
    return softmax(scores, start - base, queries->ends[query] - base, queries->sinks[query]);
}

// Adds the values of the positions from `start` to `end` to `count` outputs, which must all see the same slots there.
static void add_values(const Queries *queries, int64_t query, int64_t count, int64_t start, int64_t end) {
    const Row *row = queries->rows[query];
    for (int64_t position = start; position < end;) {
        int64_t slot = slot_at(queries->batch, row, position);
        int64_t place = slot % BLOCK_SIZE;
        int64_t run = position < row->trunk ? min(min(end, row->trunk) - position, BLOCK_SIZE - place) : 1;
        const Half *values = values_of(&queries->head, row, slot);
        const Half *next = position + run < end ? values_of(&queries->head, row, slot + run) : values;
        Buffer weights = {row_of(queries->scores, query) + (position - queries->base), queries->scores.stride};
        for (int64_t column = 0; column < queries->op->layer.head_size; column += TILE) {
            Panel panel = {values + (column * BLOCK_SIZE) + (place * TILE), run, next + (column * BLOCK_SIZE)};
            Buffer sums = {row_of(queries->vectors, query) + column, queries->vectors.stride};
            multiply_panel(sums, weights, count, &panel, true);
        }
        position += run;
    }
}

// The positions that all the queries see are added together, between each one's own before and after them.
static void mix_values(const Queries *queries) {
    int64_t shared_start = 0;
    int64_t shared_end = INT32_MAX;
    for (int64_t query = 0; query < queries->count; query++) {
        shared_start = max(shared_start, queries->starts[query]);
        shared_end = min(shared_end, min(queries->rows[query]->trunk, queries->ends[query]));
        for (int64_t i = 0; i < queries->vectors.stride; i += LANES) {
            store(row_of(queries->vectors, query) + i, splat(0.0F));
        }
    }
    if (shared_start >= shared_end) {
        shared_start = 0;
        shared_end = 0;
    }
    for (int64_t query = 0; query < queries->count; query++) {
        add_values(queries, query, 1, queries->starts[query], shared_start);
    }
    add_values(queries, 0, queries->count, shared_start, shared_end);
    for (int64_t query = 0; query < queries->count; query++) {
        add_values(queries, query, 1, max(queries->starts[query], shared_end), queries->ends[query]);
    }
}

static int64_t queries_per_kv_head(const AttendOp *op) {
    return op->queries.width / (op->layer.kv_heads * op->layer.head_size);
}

static void attend_task(const void *context, int64_t task, int thread) {
    const Attention *attention = context;
    const Pass *pass = attention->pass;
    const AttendOp *op = attention->op;
    const Workspace *space = pass->space;
    const int32_t *bounds = space->query_tiles + (task % attention->tiles);
    int64_t kv_head = task / attention->tiles;
    int64_t group = queries_per_kv_head(op);
    int64_t size = op->layer.head_size;

    Queries queries = {
        .op = op,
        .batch = pass->batch,
        .head = kv_head_of(pass, &op->layer, kv_head),
        .count = bounds[1] - bounds[0],
        .base = INT32_MAX,
        .vectors = {row_of(space->scratch, thread), padded_head_size(&op->layer)},
    };
    float *outputs[QUERY_TILE];
    for (int64_t query = 0; query < queries.count; query++) {
        int64_t index = (bounds[0] + query) / group;
        int64_t column = ((kv_head * group) + ((bounds[0] + query) % group)) * size;
        const Row *row = &pass->rows[index];
        queries.rows[query] = row;
        queries.sinks[query] = op->sinks ? op->sinks[column / size] : -__builtin_inff();
        queries.starts[query] = first_seen(op, row);
        queries.ends[query] = end_of_seen(op, row);
        queries.base = min(queries.base, queries.starts[query] / BLOCK_SIZE * BLOCK_SIZE);
        scale_floats(row_of(queries.vectors, query), values_at(pass, op->queries, index) + column, size, op->scale,
                     false);
        outputs[query] = values_at(pass, op->output, index) + column;
    }
    const Row *last = &pass->rows[(bounds[1] - 1) / group];
    int64_t end = max(last->slot + 1, queries.ends[queries.count - 1]);
    int64_t score_stride = round_up(end - queries.base, TILE) + LANES;
    queries.scores = (Buffer){row_of(queries.vectors, QUERY_TILE), score_stride};

    score_keys(&queries, last, end);
    float totals[QUERY_TILE];
    for (int64_t query = 0; query < queries.count; query++) {
        totals[query] = weigh_positions(&queries, query);
    }
    mix_values(&queries);
    for (int64_t query = 0; query < queries.count; query++) {
        scale_floats(outputs[query], row_of(queries.vectors, query), size, 1.0F / totals[query], false);
    }
}

// A KV head's queries are numbered row by row. This cuts each sequence's into even tiles, and returns how many.
static int64_t cut_into_tiles(const Pass *pass, int64_t group) {
    int32_t *bounds = pass->space->query_tiles;
    int64_t tiles = 0;
    bounds[0] = 0;
    for (int64_t end = 1; end <= pass->row_count; end++) {
        if (end < pass->row_count && pass->rows[end].table == pass->rows[end - 1].table) {
            continue;
        }
        for (int64_t left = (end * group) - bounds[tiles]; left > 0; tiles++) {
            int64_t count = divide_up(left, divide_up(left, QUERY_TILE));
            bounds[tiles + 1] = (int32_t)(bounds[tiles] + count);
            left -= count;
        }
    }
    return tiles;
}

void attend(const Pass *pass, const AttendOp *op) {
    Attention attention = {pass, op, cut_into_tiles(pass, queries_per_kv_head(op))};
    parallel_for(pass->space->pool, op->layer.kv_heads * attention.tiles, attend_task, &attention);
}
