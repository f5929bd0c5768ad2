from hypothesis import given
from hypothesis import strategies as st

from ovspec.speculation.suffix_automaton import SuffixAutomaton


def longest_match(text, query):
    for length in range(len(query), 0, -1):
        followers = {text[i + length] for i in range(len(text) - length) if text[i : i + length] == query[-length:]}
        if followers:
            return length, followers
    return 0, set(text)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.lists(st.integers(0, 4), max_size=5))
def test_the_automaton_finds_the_longest_match(text, drafts):
    automaton = SuffixAutomaton()
    for token in text:
        automaton.append(token)
    match = automaton.match()
    for count in range(len(drafts) + 1):
        assert (match.length, set(automaton.continuations(match))) == longest_match(text, text + drafts[:count])
        match = automaton.after(match, drafts[count]) if count < len(drafts) else match
