import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovspec.speculation.tree import ROOT, DraftTree
from ovspec.speculation.verify import verify

guesses = st.dictionaries(st.integers(0, 3), st.floats(0, 0.33), min_size=1, max_size=3)
additions = st.lists(st.tuples(st.integers(0, 99), guesses | st.just({0: 1.0})), max_size=25)


def grown(added):
    tree = DraftTree(9)
    for parent, found in added:
        tree.add(parent % len(tree.tokens), found)
    return tree


def texts(tree):
    nodes = range(len(tree.tokens))
    return {tuple(tree.tokens[step] for step in tree.path_to(node)): tree.probabilities[node] for node in nodes}


@given(additions)
def test_no_text_is_there_twice_and_children_are_never_likelier_than_their_parent(added):
    tree = grown(added)
    assert len(texts(tree)) == len(tree.tokens)
    for node, children in enumerate(tree.children):
        assert all(tree.parents[child] == node < child for child in children.values())
        assert tree.children_probability(node) <= 1.01


@given(additions, st.integers(0, 12))
def test_top_keeps_the_likeliest_with_their_ancestors_and_their_best_path_first(added, count):
    tree = grown(added)
    top = tree.top(count)
    assert texts(top).items() <= texts(tree).items()
    assert sorted(top.probabilities, reverse=True) == sorted(tree.probabilities, reverse=True)[: count + 1]
    assert top.likeliest_path() == list(range(1, len(top.likeliest_path()) + 1))
    assert top.is_chain == all(len(children) <= 1 for children in top.children)


def test_agreement_makes_a_token_and_what_follows_it_likelier_and_a_rival_does_the_opposite():
    for token, wanted in ((1, 0.88), (2, 0.7 * 0.4 / 0.58)):
        tree = DraftTree(9)
        first = tree.add_child(ROOT, 1, 0.7)
        second = tree.add_child(first, 5, 0.5)
        tree.add(ROOT, {token: 0.6})
        assert (tree.probabilities[first], tree.probabilities[second]) == pytest.approx((wanted, wanted / 2))


@given(additions, st.lists(st.integers(0, 3), min_size=27, max_size=27))
def test_verification_gives_the_targets_text_as_far_as_the_tree_holds_it_and_one_token_more(added, text):
    tree = grown(added)
    steps = list(verify(tree, lambda node: text[tree.depths[node]]))
    longest = max(len(known) for known in texts(tree) if list(known) == text[: len(known)])
    assert [token for _, token in steps] == text[: longest + 1]
    assert [node for node, _ in steps] == [ROOT, *tree.follow(text)]
