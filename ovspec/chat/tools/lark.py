"""Writes a grammar in llguidance's Lark syntax. Each method returns an expression to build further ones from.

llguidance's lexer takes the longest match and never goes back. So punctuation and blanks are
lexemes of their own, and free text is one lexeme together with what ends it.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache

from ovspec.chat.tools.patterns import ANY_TEXT, one_of, quoted
from ovspec.chat.tools.tags import Tags

# Enough for indented JSON. Unbounded blanks would let a small model pad for ever.
_BLANKS = r"/[ \t]{1,2}| ?(\r?\n){1,3}[ \t]{0,40}/"
# After a whole call. A model that would rather go on talking pads here with all that it may.
_GAP = r"/ |\n{1,2}/"


class Lark:
    MOST_COUNTED = 64  # a rule's parameter has this many bits, in which `any_order` notes what it has had

    def __init__(
        self, tags: Tags, stray_tokens: Collection[int], compiles: Callable[[str], bool], *, is_usual: bool = False
    ) -> None:
        """`stray_tokens` are special tokens that mean nothing to the format. `compiles` tries a whole grammar.

        If `is_usual`, the grammar has only the spelling of the format's template. It is for drafting.
        """
        self.tags = tags
        self.is_usual = is_usual
        self.arguments: dict[str, str] = {}  # each tool's rule, by its name
        self._stray_tokens = sorted(stray_tokens)
        self._compiles = cache(compiles)
        self._lines = [f"BLANKS: {_BLANKS}", f"GAP: {_GAP}"]
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0

    def text(self, text: str) -> str:
        """Exactly this text. Where the tokenizer has a token for a tag in it, it is that token."""
        tokens = self.tags.tokens
        return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else quoted(piece) for piece in self.tags.split(text))

    def blanks(self, usual: str = "") -> str:
        return self.text(usual) if self.is_usual else "BLANKS?"

    def gap(self) -> str:
        """The few blanks that may stand where the reply could also end."""
        return "" if self.is_usual else "GAP?"

    def loose(self, text: str, *, could_end: bool = False) -> str:
        """This text, with any blanks or none before each of its words and tags. The reply `could_end` before it."""
        if self.is_usual:
            return self.text(text)
        words = " BLANKS? ".join(map(self.text, self.tags.words(text)))
        return words and f"{self.gap() if could_end else self.blanks()} {words}"

    def spellings(self, usual: str, *others: str) -> str:
        return usual if self.is_usual else one_of([usual, *others])

    def stray_prose(self) -> str:
        """Free text up to its last special token, such as one that closes a citation."""
        return f"({ANY_TEXT} <[{','.join(map(str, self._stray_tokens))}]>)*" if self._stray_tokens else ""

    def until(self, pattern: str, end: str) -> str:
        """A match of `pattern`, and then the first `end` that comes."""
        if end in self.tags.tokens:
            return f"{self.terminal(pattern)} {self.text(end)}"
        return self.shortest(f"({pattern}) {quoted(end)}")

    def shortest(self, pattern: str) -> str:
        return self._define("rule", self.terminal(pattern), "[lazy]")

    def any_order(self, required: Sequence[str], optional: Sequence[str], repeated: Sequence[str], comma: str) -> str:
        """Items with `comma` between them: each of the first kind once, and of the second once at most."""
        if required and (self.is_usual or len(required) > self.MOST_COUNTED):
            others = [*optional, *repeated]
            before = f"({self.rule(one_of(others))} {comma})*" if others and not self.is_usual else ""
            after = f"({comma} {self.rule(one_of(others))})*" if others else ""
            return self.rule(f" {comma} ".join(f"{before} {item}" for item in required) + f" {after}")
        once = [*required, *optional]
        counted = once[: self.MOST_COUNTED]
        uncounted = [*once[self.MOST_COUNTED :], *repeated]
        if not counted:
            item = self.rule(one_of(uncounted)) if uncounted else None
            return f"({item} ({comma} {item})*)?" if item else ""
        item = self.new_name()
        rest = self.new_name()
        choices = [
            f"{self.rule(choice)} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, choice in enumerate(counted)
        ]
        choices += [f"{self.rule(one_of(uncounted))} {rest}::_"] if uncounted else []
        has_required = f"%if is_ones([0:{len(required)}])" if required else ""
        has_room = "" if uncounted else f"%if not(is_ones([0:{len(counted)}]))"
        self.define(f"{item}::_", "\n | ".join(choices))
        self.define(f"{rest}::_", f'"" {has_required}\n | {self.rule(comma) if comma else ""} {item}::_ {has_room}')
        return self.rule(f"{item}::0x0") + ("" if required else "?")

    def rule(self, expression: str) -> str:
        """A name for an expression that is used twice."""
        return self._define("rule", expression)

    def terminal(self, pattern: str) -> str:
        """Only here may regular expressions be joined by & and negated by ~."""
        return self._define("TERMINAL", pattern)

    def new_name(self, prefix: str = "rule") -> str:
        """For a rule that is used before it is defined."""
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, name: str, expression: str) -> None:
        self._lines.append(f"{name}: {expression}")

    def takes_pattern(self, pattern: str) -> bool:
        """Whether llguidance can match it. It has no look-ahead, for one."""
        return self._compiles(f"start: PATTERN\nPATTERN: {pattern}")

    def takes_rule(self, expression: str) -> bool:
        return self._compiles(f"start: {expression}")

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def _define(self, prefix: str, expression: str, attributes: str = "") -> str:
        key = (prefix + attributes, expression)
        if key not in self._names:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + attributes, expression)
        return self._names[key]
