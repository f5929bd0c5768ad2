from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ovspec.backends.block_pool import BlockPool


def new_pool(limit=6, grow=lambda blocks: None):
    return BlockPool(2, limit, limit, grow)


def written(pool, tokens, salt=None):
    cache = pool.open(tokens, salt)
    assert pool.reserve(cache, len(tokens))
    cache.tokens[:] = tokens
    pool.publish(cache)
    return cache


def test_only_full_blocks_after_the_same_prefix_and_salt_are_shared():
    pool = new_pool(20)
    first = written(pool, [1, 2, 3, 4, 5])
    assert pool.open([1, 2, 3, 4, 5, 6], None).block_table == first.block_table[:2]
    assert pool.open([1, 2, 9, 9], None).tokens == [1, 2]
    assert pool.open([3, 4], None).length == pool.open([1, 2], "other").length == 0


def test_the_oldest_prefix_is_evicted_first_and_from_its_end():
    pool = new_pool(4)
    for tokens in ([1, 2, 3, 4], [5, 6, 7, 8]):
        pool.trim(written(pool, tokens), 0)
    written(pool, [9])
    assert [pool.open(tokens, None).length for tokens in ([1, 2, 3, 4], [5, 6, 7, 8])] == [2, 4]


def test_a_refusal_takes_nothing():
    def no_memory(blocks):
        raise MemoryError

    for pool in (new_pool(2), new_pool(grow=no_memory)):
        cache = pool.open([], None)
        assert not pool.reserve(cache, 5)
        assert cache.block_table == [] and pool.used == 0


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9) | st.integers(0, 9) | st.none(), max_size=40))
def test_a_found_block_always_holds_its_text_and_none_is_lost(actions):
    pool, caches, contents = new_pool(10), [], {}
    for action in actions:
        if isinstance(action, list):
            cache = pool.open(action, None)
            assert all(contents[block] == action[: 2 * i + 2] for i, block in enumerate(cache.block_table))
            caches.append(cache)
            if pool.reserve(cache, len(action)):
                contents |= {block: action[: 2 * i + 2] for i, block in enumerate(cache.block_table)}
                cache.tokens[:] = action
                pool.publish(cache)
        elif action is None:
            pool.clear_prefix_cache()
        elif caches:
            pool.trim(caches.pop(action % len(caches)), 0)
        assert pool.used == len(Counter(block for cache in caches for block in cache.block_table))
        assert all(contents[b] == c.tokens[: 2 * i + 2] for c in caches for i, b in enumerate(c.block_table))
