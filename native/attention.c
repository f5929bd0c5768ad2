// Attention over the paged cache, for chains and trees: how it is shared out between the threads.
//
// A query adds up each part of the context span by span, and then joins the parts in their order. Both are cut at fixed
// positions. So its bits are the same whichever queries are beside it, and whether one thread reads all parts or not.
#include "attention.h"

#include "activations.h"
#include "pool.h"
#include "span.h"

static const float LOG2_E = 1.44269504F;

typedef struct {
    const Pass *pass;
    const AttendOp *op;
    int64_t groups;  // of queries, for each KV head
    int64_t parts;   // of the longest context
} Attention;

// Up to QUERY_GROUP queries of one sequence and one KV head. A KV head's queries are numbered row by row.
typedef struct {
    int64_t kv_head;
    int64_t first;
    int64_t count;
} QueryGroup;

// A thread's scratch memory, in this order.
typedef struct {
    Buffer totals;
    Buffer part;
    Buffer integers;
    Buffer span;
} Scratch;

static int64_t first_seen(const AttendOp *op, const Row *row) {
    return max((op->window_ends_at_anchor ? row->anchor : row->position + 1) - op->window, 0);
}

static int64_t end_of_seen(const AttendOp *op, const Row *row) {
    return op->is_causal ? row->position + 1 : max(row->position + 1, row->trunk);
}

static int64_t queries_per_kv_head(const AttendOp *op) {
    return op->queries.width / (op->layer.kv_heads * op->layer.head_size);
}

static QueryGroup group_of(const Attention *attention, int64_t task) {
    const int32_t *bounds = attention->pass->space->query_groups + (task % attention->groups);
    return (QueryGroup){task / attention->groups, bounds[0], bounds[1] - bounds[0]};
}

static int64_t row_of_query(const AttendOp *op, QueryGroup group, int64_t index) {
    return (group.first + index) / queries_per_kv_head(op);
}

static int64_t head_of_query(const AttendOp *op, QueryGroup group, int64_t index) {
    return (group.kv_head * queries_per_kv_head(op)) + ((group.first + index) % queries_per_kv_head(op));
}

static float *head_of(const Attention *attention, Place place, QueryGroup group, int64_t index) {
    const AttendOp *op = attention->op;
    float *row = values_at(attention->pass, place, row_of_query(op, group, index));
    return row + (head_of_query(op, group, index) * op->layer.head_size);
}

static void prefetch_heads(const Attention *attention, Place place, QueryGroup group) {
    for (int64_t index = 0; index < group.count; index++) {
        prefetch_floats(head_of(attention, place, group, index), attention->op->layer.head_size);
    }
}

static Scratch scratch_of(const Attention *attention, int thread) {
    const KvLayer *layer = &attention->op->layer;
    Scratch scratch;
    scratch.totals = (Buffer){row_of(attention->pass->space->scratch, thread), sums_width(layer)};
    scratch.part = from_row(scratch.totals, QUERY_GROUP);
    scratch.integers = (Buffer){row_of(scratch.part, QUERY_GROUP), padded_head_size(layer) / PAIR};
    int64_t slots = SPAN_POSITIONS + round_up(attention->pass->batch->most_branch_slots, BLOCK_SIZE);
    scratch.span = (Buffer){row_of(scratch.integers, QUERY_GROUP), slots};
    return scratch;
}

static void clear_sums(float *sums, const KvLayer *layer) {
    for (int64_t i = 0; i < sums_width(layer); i += LANES) {
        store(sums + i, splat(i == peak_column(layer) ? NO_PEAK : 0.0F));
    }
}

// With the sink's weight, which has no value.
static void start_totals(const AttendOp *op, QueryGroup group, Buffer totals) {
    for (int64_t index = 0; index < group.count; index++) {
        float *sums = row_of(totals, index);
        clear_sums(sums, &op->layer);
        if (op->sinks) {
            Floats score = splat(op->sinks[head_of_query(op, group, index)] * LOG2_E);
            store(sums + peak_column(&op->layer), whole_above(score));
            sums[total_column(&op->layer)] = rough_power_of_two(score - whole_above(score), LARGEST_WEIGHT)[0];
        }
    }
}

static void join_part(const KvLayer *layer, Buffer totals, Buffer part, int64_t count) {
    for (int64_t index = 0; index < count; index++) {
        float *sums = row_of(totals, index);
        const float *more = row_of(part, index);
        int64_t column = peak_column(layer);
        Floats peak = larger(load(more + column), load(sums + column));
        Floats kept = whole_power_of_two(load(sums + column) - peak);
        Floats added = whole_power_of_two(load(more + column) - peak);
        for (int64_t i = 0; i < column; i += LANES) {
            store(sums + i, multiply_add(load(more + i), added, load(sums + i) * kept));
        }
        store(sums + column, peak);
    }
}

static void write_outputs(const Attention *attention, QueryGroup group, Buffer totals) {
    const AttendOp *op = attention->op;
    int64_t size = op->layer.head_size;
    for (int64_t index = 0; index < group.count; index++) {
        const float *sums = row_of(totals, index);
        float total = sum_lanes(load(sums + total_column(&op->layer)));
        scale_floats(head_of(attention, op->output, group, index), sums, size, 1.0F / total, false);
    }
}

static Reader read_queries(const Attention *attention, QueryGroup group, Query *queries, const Scratch *scratch) {
    const Pass *pass = attention->pass;
    const AttendOp *op = attention->op;
    int64_t end = 0;
    Positions shared = {0, INT64_MAX};
    for (int64_t index = 0; index < group.count; index++) {
        int64_t row = row_of_query(op, group, index);
        const float *floats = head_of(attention, op->queries, group, index);
        int16_t *integers = (int16_t *)row_of(scratch->integers, index);
        Query *query = &queries[index];
        query->row = &pass->rows[row];
        query->start = first_seen(op, query->row);
        query->end = end_of_seen(op, query->row);
        query->scale = round_by_length(integers, floats, &op->layer) * op->scale * LOG2_E;
        end = max(end, query->end);
        shared.start = max(shared.start, query->start);
        shared.end = min(shared.end, min(query->end, query->row->trunk));
    }
    KvHead head = kv_head_of(pass, &op->layer, group.kv_head, &pass->rows[row_of_query(op, group, 0)]);
    return (Reader){pass->batch, &op->layer, head, end, shared, op->softcap * LOG2_E, scratch->integers, scratch->span};
}

static void read_part(const Reader *reader, Query *queries, int64_t count, int64_t part, Buffer sums) {
    for (int64_t index = 0; index < count; index++) {
        queries[index].sums = row_of(sums, index);
        clear_sums(queries[index].sums, reader->layer);
    }
    int64_t end = min((part + 1) * PART_POSITIONS, reader->end);
    for (int64_t first = part * PART_POSITIONS; first < end; first += SPAN_POSITIONS) {
        add_span(reader, queries, count, first);
    }
}

static void attend_whole(const void *context, int64_t task, int thread) {
    const Attention *attention = context;
    QueryGroup group = group_of(attention, task);
    Scratch scratch = scratch_of(attention, thread);
    Query queries[QUERY_GROUP];
    prefetch_heads(attention, attention->op->queries, group);
    Reader reader = read_queries(attention, group, queries, &scratch);
    prefetch_heads(attention, attention->op->output, group);
    int64_t start = reader.end;
    for (int64_t index = 0; index < group.count; index++) {
        start = min(start, queries[index].start);
    }
    start_totals(attention->op, group, scratch.totals);
    for (int64_t part = start / PART_POSITIONS; part * PART_POSITIONS < reader.end; part++) {
        read_part(&reader, queries, group.count, part, scratch.part);
        join_part(reader.layer, scratch.totals, scratch.part, group.count);
    }
    write_outputs(attention, group, scratch.totals);
}

static Buffer sums_of_part(const Attention *attention, int64_t task, int64_t part) {
    return from_row(attention->pass->space->part_sums, ((task * attention->parts) + part) * QUERY_GROUP);
}

static void attend_part(const void *context, int64_t index, int thread) {
    const Attention *attention = context;
    int64_t task = index / attention->parts;
    int64_t part = index % attention->parts;
    QueryGroup group = group_of(attention, task);
    Scratch scratch = scratch_of(attention, thread);
    Query queries[QUERY_GROUP];
    Reader reader = read_queries(attention, group, queries, &scratch);
    read_part(&reader, queries, group.count, part, sums_of_part(attention, task, part));
}

static void join_parts(const void *context, int64_t task, int thread) {
    const Attention *attention = context;
    QueryGroup group = group_of(attention, task);
    Buffer totals = scratch_of(attention, thread).totals;
    start_totals(attention->op, group, totals);
    for (int64_t part = 0; part < attention->parts; part++) {
        join_part(&attention->op->layer, totals, sums_of_part(attention, task, part), group.count);
    }
    write_outputs(attention, group, totals);
}

// Cuts each sequence's queries of one KV head into even groups, and returns how many.
static int64_t cut_into_groups(const Pass *pass, int64_t queries_per_row) {
    int32_t *bounds = pass->space->query_groups;
    int64_t groups = 0;
    bounds[0] = 0;
    for (int64_t end = 1; end <= pass->row_count; end++) {
        if (end < pass->row_count && pass->rows[end].table == pass->rows[end - 1].table) {
            continue;
        }
        for (int64_t left = (end * queries_per_row) - bounds[groups]; left > 0; groups++) {
            int64_t count = divide_up(left, divide_up(left, QUERY_GROUP));
            bounds[groups + 1] = (int32_t)(bounds[groups] + count);
            left -= count;
        }
    }
    return groups;
}

void attend(const Pass *pass, const AttendOp *op) {
    Pool *pool = pass->space->pool;
    Attention attention = {pass, op, cut_into_groups(pass, queries_per_kv_head(op)), 0};
    for (const Row *row = pass->rows; row < pass->rows + pass->row_count; row++) {
        attention.parts = max(attention.parts, divide_up(end_of_seen(op, row), PART_POSITIONS));
    }
    int64_t tasks = op->layer.kv_heads * attention.groups;
    if (tasks > pass->space->most_split_tasks || attention.parts == 1 || op->window <= PART_POSITIONS) {
        parallel_for(pool, tasks, attend_whole, &attention);
        return;
    }
    parallel_for(pool, tasks * attention.parts, attend_part, &attention);
    parallel_for(pool, tasks, join_parts, &attention);
}
