"""Reads a JSON file one value at a time, so that its size does not matter."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from ...errors import CommandError
from ..trace_files import TraceFile

_CHUNK = 1 << 20
_MAX_VALUE = 32 << 20
# A number that is cut off would still parse, so this much of what follows is always there.
_LOOKAHEAD = 4096
_SPACE = re.compile(r"\s*")
# The profiler does not escape control characters in names.
_DECODER = json.JSONDecoder(strict=False)


def read_members(file: TraceFile, listed: str) -> Iterator[tuple[str, Any]]:
    """The keys and values of the file's object. The list `listed` comes one item at a time.

    A file that is a list counts as that list.
    """
    with file.open() as binary:
        encoding = json.detect_encoding(file.head)
        text = _Text(str(file), io.TextIOWrapper(binary, encoding, errors="replace"))
        if text.peek() == "[":
            yield from ((listed, text.value()) for _ in text.items("[]"))
            return
        for _ in text.items("{}"):
            key = text.value()
            text.take(":")
            if key == listed:
                yield from ((key, text.value()) for _ in text.items("[]"))
            else:
                yield key, text.value()


class _Text:
    def __init__(self, name: str, file: io.TextIOBase) -> None:
        self._name, self._file = name, file
        self._text, self._at, self._dropped, self._has_ended = "", 0, 0, False

    def peek(self) -> str:
        """The next character that is not a space."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if len(self._text) - self._at >= _LOOKAHEAD or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, expected: str) -> None:
        if self.peek() != expected:
            raise self._error(f"Expecting {expected!r}", self._at)
        self._at += 1

    def items(self, brackets: str) -> Iterator[None]:
        """Stops before each item between these brackets, which the caller then reads."""
        self.take(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self.take(",")
        self._at += 1

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                if not is_cut or not self._read_more():
                    raise self._error(error.msg, len(self._text) if is_cut else error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._error(str(error), self._at) from None
            else:
                return value

    def _is_near_end(self, at: int) -> bool:
        # The longest word, "-Infinity", may be cut anywhere.
        return len(self._text) - at < 10

    def _read_more(self) -> bool:
        if self._has_ended:
            return False
        if len(self._text) - self._at > _MAX_VALUE:
            raise self._error(f"A value of over {_MAX_VALUE >> 20} MiB", self._at)
        more = self._file.read(_CHUNK)
        self._has_ended = not more
        self._dropped += self._at
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, problem: str, at: int) -> CommandError:
        if self._has_ended and self._is_near_end(at):
            return CommandError(
                f"{self._name} is truncated. Copy it again. An execution trace is whole only after "
                "unregister_callback()."
            )
        return CommandError(f"{self._name} is damaged at character {self._dropped + at}: {problem}")
