"""The tags by which a chat template closes the assistant's turn. Many models' configs do not list them."""

from collections.abc import Callable, Collection

from ovspec.chat.template import ANSWER, CALL_ARGUMENT, CALLING, QUESTION, ChatTemplate
from ovspec.utils.sequences import common_prefix_length

# Gives the ids of the added tokens in a text, in order.
TagFinder = Callable[[str], list[int]]

_WORDS = "wordsofanswer"
_THOUGHT = "wordsofthought"
_NEXT = "wordsofquestion"
_LLAMA_CALL_END = "<|eom_id|>"  # its template writes this only for built-in tools, and the model for any


def turn_end_ids(template: ChatTemplate, tags_in: TagFinder, listed: Collection[int]) -> set[int]:
    """`listed` are the ending tokens that the configs name. Where one closes a turn, nothing is added."""
    answered = [QUESTION, ANSWER | {"content": _WORDS}]
    closed = template.sample(answered, "closed_turn")
    at_end = tags_in(closed.partition(_WORDS)[2])
    asked_again = template.sample([*answered, QUESTION | {"content": _NEXT}], "new_turn")
    between = tags_in(_text_between(asked_again, _WORDS, _NEXT))
    always_opens_a_turn = closed == template.sample(answered, "new_turn")

    # What follows the answer both at the end and before the next question belongs to its turn.
    closing = at_end[: common_prefix_length(at_end, between)]
    if not at_end:
        closings = [between[:1]]  # the model ends by opening the user's turn, as GLM does
    elif always_opens_a_turn:
        closings = [] if set(closing) & set(listed) else [(closing or at_end)[:1]]
    else:
        # The last answer may have a tag of its own, and so may a call, as in gpt-oss.
        closings = [closing or at_end, _tags_after_calls(template, tags_in)]
    ends = {tags[-1] for tags in closings if tags and not set(tags) & set(listed)}
    if _LLAMA_CALL_END in template.source:
        ends.update(tags_in(_LLAMA_CALL_END))
    return ends - _tags_inside_a_turn(template, tags_in)


def _tags_after_calls(template: ChatTemplate, tags_in: TagFinder) -> list[int]:
    """Without those that only close one call, since another may follow."""
    one = template.sample([QUESTION, CALLING], "closed_turn")
    two = template.sample([QUESTION, CALLING | {"tool_calls": 2 * list(CALLING["tool_calls"])}], "closed_turn")
    between = tags_in(_text_between(two, CALL_ARGUMENT, CALL_ARGUMENT))
    return [tag for tag in tags_in(one.partition(CALL_ARGUMENT)[2]) if tag not in between]


def _tags_inside_a_turn(template: ChatTemplate, tags_in: TagFinder) -> set[int]:
    """Those after which the model writes on. Some templates close the reasoning by the answer's tag."""
    reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
    thought = template.sample([QUESTION, ANSWER | reasoning | {"content": _WORDS}], "closed_turn")
    return set(tags_in(_text_between(thought, _THOUGHT, _WORDS)))


def _text_between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""
