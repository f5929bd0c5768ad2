"""Scripts for the conversations that the target writes to train its own head, or to calibrate its weights on.

A script yields what it wants written and is sent the tokens, so any batched writer can run many at once.
"""

import random
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from ovspec.chat.messages import Message
from ovspec.text import openings
from ovspec.text.tokenizer import Tokenizer

_CONTENT = "\ue000"


@dataclass(frozen=True)
class Writing:
    prompt: list[int]
    limit: int
    temperature: float
    is_answer: bool = False  # answers are what the head is trained on


Script = Generator[Writing, list[int], None]
_Text = Generator[Writing, list[int], str]


class Conversations:
    def __init__(
        self, tokenizer: Tokenizer, seed: int, max_tokens: int, prompts: Sequence[list[int]] = (), answer: int = 224
    ) -> None:
        self._tokenizer = tokenizer
        self._random = random.Random(seed)
        self._max_tokens = max_tokens
        self._answer_limit = min(answer, max_tokens // 2)
        self._prompts = prompts
        self._unused: list[list[int]] = []
        self._rounds = seed // len(prompts) if prompts else 0  # a resumed run's seed is how many it has written
        self._passages: deque[str] = deque(maxlen=4096)

    def script(self) -> Script:
        if self._prompts:
            yield from self._answer_own_prompt()
            return
        messages: list[Message] = []
        if self._random.random() < 0.1 and self._takes_system_message():
            messages.append({"role": "system", "content": self._pick(openings.SYSTEMS)})
        kinds = {
            self._chat: 30,
            self._question: 14,
            self._code: 10,
            self._maths: 14,
            self._translation: 9,
            self._summary: 9,
            self._grounded: 9,
            self._edit: 5,
        }
        words = yield from self._random.choices(list(kinds), list(kinds.values()))[0]()
        while words.strip():
            messages.append({"role": "user", "content": words.strip()})
            greedy = self._random.random() < 0.75
            answer = yield self._writing(self._encode(messages), self._answer_limit, 0.0 if greedy else 0.7, True)
            if self._random.random() > 0.1:
                return
            messages.append({"role": "assistant", "content": self._tokenizer.decode(answer)})
            words = yield from self._user_turn("", 48, messages)

    def _answer_own_prompt(self) -> Script:
        # Greedy answers would repeat, so only the first time through the prompts is greedy.
        if not self._unused:
            self._unused = self._random.sample(list(self._prompts), len(self._prompts))
            self._rounds += 1
        yield self._writing(self._unused.pop(), self._answer_limit, 0.0 if self._rounds == 1 else 0.8, True)

    def _chat(self) -> _Text:
        return self._user_turn(self._pick(openings.CHAT), 96)

    def _code(self) -> _Text:
        return self._user_turn(self._pick(openings.CODE), 96)

    def _maths(self) -> _Text:
        return self._user_turn(self._pick(openings.MATHS), 96)

    def _question(self) -> _Text:
        words = yield from self._user_turn(self._pick(openings.QUESTIONS), 32)
        return self._casual(_up_to(words, "?\n"))

    def _translation(self) -> _Text:
        source, target = self._random.choice(list(openings.FOREIGN)), "English"
        if self._random.random() < 0.65:
            text = yield from self._continue(self._pick(openings.FOREIGN[source]), 56)
        else:
            source, target = target, source
            text = yield from self._continue(self._pick(openings.DOCUMENTS), 56)
        return self._pick(openings.TRANSLATIONS, text=_up_to(text, ".\n", 40), source=source, target=target)

    def _summary(self) -> _Text:
        return self._pick(openings.SUMMARIES, text=(yield from self._long_text()))

    def _grounded(self) -> _Text:
        lead = self._pick(openings.GROUNDED, text=(yield from self._long_text()))
        lead += "" if lead[-1].isspace() else " "
        words = yield from self._user_turn(lead + self._pick(openings.QUESTIONS), 32)
        return lead + self._casual(_up_to(words[len(lead) :], "?\n"))

    def _edit(self) -> _Text:
        if self._random.random() < 0.3:
            return self._pick(openings.CODE_EDITS, text=(yield from self._continue(self._pick(openings.PROGRAMS), 96)))
        return self._pick(openings.EDITS, text=_up_to((yield from self._passage()), ".\n", 300))

    def _long_text(self) -> _Text:
        first = yield from self._passage()
        others = self._random.sample(self._passages, min(len(self._passages), self._random.choice((0, 0, 1, 2, 3, 4))))
        return "\n".join([first, *others])

    def _passage(self) -> _Text:
        # A passage costs as much to write as an answer, so each serves several conversations.
        if len(self._passages) > 8 and self._random.random() < 0.5:
            return self._random.choice(self._passages)
        if self._random.random() < 0.6:
            text = yield from self._continue(self._pick(openings.DOCUMENTS), self._answer_limit)
        else:
            request = self._encode([{"role": "user", "content": self._pick(openings.PASSAGES)}])
            text = self._tokenizer.decode((yield self._writing(request, self._answer_limit, 0.9)))
        text = text[: text.rfind(".") + 1] or text
        self._passages.append(text)
        return text

    def _continue(self, opening: str, limit: int) -> _Text:
        return opening + self._tokenizer.decode((yield self._writing(self._tokenizer.encode(opening), limit, 0.9)))

    def _user_turn(self, opening: str, limit: int, earlier: Sequence[Message] = ()) -> _Text:
        """Stop the template inside the user's turn, so that the target plays the user."""
        lead = self._render([*earlier, {"role": "user", "content": _CONTENT}]).partition(_CONTENT)[0]
        prompt = self._tokenizer.encode(lead + opening, add_special_tokens=self._tokenizer.template is None)
        return opening + self._tokenizer.decode((yield self._writing(prompt, limit, 1.0)))

    def _render(self, messages: Sequence[Message]) -> str:
        if template := self._tokenizer.template:
            return template.render(messages, {})
        return "".join(f"{message['role']}: {message['content']}\n" for message in messages) + "assistant:"

    def _encode(self, messages: Sequence[Message]) -> list[int]:
        return self._tokenizer.encode(self._render(messages), add_special_tokens=self._tokenizer.template is None)

    def _takes_system_message(self) -> bool:
        return self._tokenizer.template is not None and "system" in self._tokenizer.template.source

    def _writing(self, prompt: list[int], limit: int, temperature: float, is_answer: bool = False) -> Writing:
        limit = min(limit, self._answer_limit)
        room = self._max_tokens - limit
        if len(prompt) > room:  # both ends hold the template's turn markers
            prompt = prompt[: room // 2] + prompt[len(prompt) - room // 2 :]
        return Writing(prompt, limit, temperature, is_answer)

    def _pick(self, choices: Sequence[str], **fields: Any) -> str:
        choice = self._random.choice
        blanks = {
            "topic": choice(openings.TOPICS),
            "name": choice(openings.NAMES),
            "number": self._random.randint(2, 90),
        }
        return choice(choices).format(**blanks, **fields)

    def _casual(self, question: str) -> str:
        return question.lower().rstrip("?\n") if self._random.random() < 0.3 else question


def _up_to(text: str, marks: str, at_least: int = 8) -> str:
    """`text` through the first of `marks` that comes after `at_least` characters."""
    ends = [index for mark in marks if (index := text.find(mark, at_least)) >= 0]
    return text[: min(ends) + 1] if ends else text
