"""A file in PARAM's basic format as entries, whose fields are checked as they are read."""

import json
import re
from collections.abc import Sequence

from ..errors import CommandError
from .sweep import DTYPE_ALIASES, DTYPES
from .trace_files import TraceFile

_MAX_NUMBER = 2**63 - 1
# Such a file is read whole, and takes about ten times its size.
_MAX_BYTES = 128 << 20


def normalize_name(name: str) -> str:
    """PARAM and PyTorch spell one name as all_reduce and allreduce, pg_id and pgId."""
    return re.sub(r"[\s_-]", "", name.lower())


class Entry:
    def __init__(self, location: str, pairs: Sequence[tuple[str, object]]) -> None:
        self.location = location
        self._fields: dict[str, object] = {}
        for key, value in pairs:
            if (name := normalize_name(key)) in self._fields and self._fields[name] != value:
                raise self.error(f"{_show(key)} is given twice, with different values")
            self._fields[name] = value

    def error(self, problem: str) -> CommandError:
        return CommandError(f"{self.location}: {problem}")

    def get(self, key: str) -> object:
        return self._fields.get(normalize_name(key))

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def word(self, key: str) -> str:
        value = self._require(key)
        if not isinstance(value, str):
            raise self.error(f'"{key}" must be a name, not {_show(value)}')
        return normalize_name(value)

    def unknown(self, key: str, known: Sequence[str]) -> CommandError:
        return self.error(f'"{key}" is {_show(self.get(key))}, not one of {", ".join(known)}')

    def dtype(self) -> str:
        name = self.word("dtype").removeprefix("torch.")
        if (name := DTYPE_ALIASES.get(name, name)) not in DTYPES:
            raise self.unknown("dtype", list(DTYPES))
        return name

    def is_true(self, key: str) -> bool:
        if (value := self.get(key)) not in (None, False, True):
            raise self.error(f'"{key}" must be true or false, not {_show(value)}')
        return bool(value)

    def number(self, key: str, lowest: int = 0) -> int:
        return self._integer(key, self._require(key), lowest)

    def numbers(self, key: str) -> tuple[int, ...]:
        """Empty if the field is missing."""
        values = self.get(key) if self.has(key) else []
        if not isinstance(values, list):
            raise self.error(f'"{key}" must be a list, not {_show(values)}')
        return tuple(self._integer(key, value, 0) for value in values)

    def identifier(self, key: str) -> str | None:
        """A request's or a group's name, which is only compared, and may be of any type."""
        value = self.get(key)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return None if value is None else str(value).strip()

    def _require(self, key: str) -> object:
        if not self.has(key):
            raise self.error(f'"{key}" is missing')
        return self.get(key)

    def _integer(self, key: str, value: object, lowest: int) -> int:
        number = value
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,19}\s*", value):
            number = int(value)
        if isinstance(value, float) and value.is_integer():
            number = int(value)
        if type(number) is not int or not lowest <= number <= _MAX_NUMBER:
            raise self.error(f'"{key}" needs a whole number from {lowest} up, not {_show(value)}')
        return number


def read_entries(file: TraceFile) -> list[Entry]:
    file.refuse_other_formats()
    name, formats = str(file), "a trace of torch.profiler, or an execution trace"
    with file.open() as opened:
        data = opened.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise CommandError(
            f"{name} is not {formats}, and in PARAM's basic format a file may have "
            f"{_MAX_BYTES >> 20} MiB. Cut it down to one step."
        )
    try:
        # Only markers, which are not read, can hold text that is not ASCII.
        text = data.decode(json.detect_encoding(data), errors="replace")
        # Objects become tuples of pairs, in which a repeated key can still be seen.
        document = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{name} is not JSON: {error}") from error
    if not isinstance(document, list):
        raise CommandError(
            f"{name} is not in PARAM's basic format, which is a list of entries, nor {formats}"
        )
    entries = []
    for number, pairs in enumerate(document, 1):
        if not isinstance(pairs, tuple):
            raise CommandError(f"{name}, entry {number}: {_show(pairs)} is not an object")
        entries.append(Entry(f"{name}, entry {number}", pairs))
    return entries


def _show(value: object) -> str:
    text = "{...}" if isinstance(value, tuple) else json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
