"""Stop strings. Text that may yet become one is held back."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ovspec.utils.sequences import partial_match_start

_FIRST_MARK = 0xD800  # lone surrogates, which no decoded text has


class Stops:
    def __init__(
        self,
        stops: Sequence[str],
        hidden_tokens: Mapping[int, str],
        thought_markers: Collection[str],
        is_complete: Callable[[str, str], bool] | None,
        *,
        keeps_stop: bool,
    ) -> None:
        """With a grammar, a stop fires only where the answer before it `is_complete`."""
        self.fired: str | None = None  # the stop that ended the answer
        self.is_armed = True
        self._keeps_stop = keeps_stop
        self._is_complete = is_complete
        self._unchecked: list[str] = []  # what has been released of the answer since `is_complete` was last asked
        self._held = ""
        # A special token has no text. Where a stop names one, a mark stands for it until the text is released.
        named = {token: text for token, text in hidden_tokens.items() if any(text in s for s in stops)}
        self._marks = {token: chr(_FIRST_MARK + index) for index, token in enumerate(named)}
        self._without_marks = dict.fromkeys(map(ord, self._marks.values()))
        self._all: dict[str, str] = {}  # each stop as it was given, by its spellings
        self._with_tags: list[str] = []
        for stop in stops:
            marked = stop
            for token, text in named.items():
                marked = marked.replace(text, self._marks[token])
            self._all |= {stop: stop, marked: stop}
            if any(marker in stop for marker in thought_markers):
                self._with_tags += {stop, marked}

    def add(self, token: int, before_answer: str, answer: str, *, is_answering: bool) -> tuple[str, str]:
        """Returns what is now certain of a token's two parts. Reasoning ends only at a stop that names its tags."""
        if not self._all:
            return before_answer, answer
        mark = self._marks.get(token, "")
        if not is_answering:
            return self._release(before_answer + mark, is_answer=False), ""
        released = self._release(before_answer, is_answer=False) if before_answer else ""
        return released, "" if self.fired else self._release(answer + mark, is_answer=True)

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held.translate(self._without_marks)

    def _release(self, new: str, *, is_answer: bool) -> str:
        stops = tuple(self._all if is_answer else self._with_tags)
        text = self._held + new
        found = (i for i in range(len(text)) if text.startswith(stops, i))
        end = next((i for i in found if self._may_end(text[:i])), None)
        if end is not None:
            spelling = min((stop for stop in stops if text.startswith(stop, end)), key=len)
            self.fired = self._all[spelling]
            self._held = ""
            if self._keeps_stop:
                end += len(spelling)
        else:
            end = partial_match_start(text, stops)
            self._held = text[end:]
        released = text[:end].translate(self._without_marks)
        if is_answer and self._is_complete:
            self._unchecked.append(released)
        return released

    def _may_end(self, unreleased: str) -> bool:
        if not self.is_armed or self._is_complete is None:
            return self.is_armed
        released = "".join(self._unchecked)
        self._unchecked.clear()
        return self._is_complete(released, unreleased.translate(self._without_marks))
