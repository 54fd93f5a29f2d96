"""Turns the JSON of `ucc-rs status` into text."""

import itertools
import json
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from ..counts import counted

Json = dict[str, Any]

# A larger job shows the rows that say most. The JSON has all.
_MOST_ROWS = 8
_STATES = {
    "silent": "does not answer",
    "died": "has died",
    "left": "has left",
    "absent": "has not arrived",
    "not_asked": "was not reached",
}


def render(status: Json) -> str:
    blocks = [
        f"pid {each['pid']} gave no answer: {each['reason']}." for each in status["unanswered"]
    ]
    blocks += ["\n".join(_job(job)) for job in status["jobs"]]
    text = "\n\n".join(blocks) or "This user has no ucc_rs job on this host."
    # Names and stacks come from the job, and must not steer the terminal.
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _job(job: Json) -> Iterator[str]:
    ranks = job["ranks"]
    hosts = {rank["host"] for rank in ranks} - {None}
    yield f"A job of {counted(len(ranks), 'rank')} on {counted(len(hosts), 'host')}"
    blamed = {rank for cause in job["causes"] for rank in cause["ranks"]}
    states = {rank["rank"]: rank["state"] for rank in ranks}
    for group in job["groups"]:
        yield ""
        yield from _group(group, states, blamed)
    for rank in ranks:
        if rank["stack"] is not None:
            yield f"\nrank {rank['rank']} (host {rank['host']}, pid {rank['pid']}):"
            yield textwrap.indent(rank["stack"], "  ")
    yield f"\nVerdict: {job['verdict']}."


def _group(group: Json, states: dict[int, str], blamed: set[int]) -> Iterator[str]:
    members = group["members"]
    hosts = list(dict.fromkeys(member["host"] for member in members if member["host"]))
    named = ", ".join(hosts[:_MOST_ROWS]) + (", ..." if len(hosts) > _MOST_ROWS else "")
    name = json.dumps(group["name"], ensure_ascii=False)
    yield f"group {name}: {_ranks(member['rank'] for member in members)} on {named}"
    if group["error"]:
        yield f"  failed: {group['error']}"
    for call in group["pending"]:
        lacks = f", needs {_ranks(call['waits_for'])}" if call["waits_for"] else ""
        pending = f"pending on {_ranks(call['ranks'])} for {call['seconds']:.1f} s"
        yield f"  {call['call']}: {pending}{lacks}"
    if group["forming"] or not any(member["last_call"] for member in members):
        return

    def says_most(member: Json) -> tuple[bool, float]:
        return member["rank"] not in blamed, -(member["waiting"] or {}).get("delay_seconds", 0)

    shown = sorted(sorted(members, key=says_most)[:_MOST_ROWS], key=lambda member: member["rank"])
    rows = [["rank", "host", "pid", "last call", "waited", "came last", "delay", ""]]
    rows += [_row(member, states[member["rank"]], group["stragglers"]) for member in shown]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()
    if len(shown) < len(members):
        yield f"  and {counted(len(members) - len(shown), 'more rank')}"


def _row(member: Json, state: str, stragglers: list[int]) -> list[str]:
    who = [str(member["rank"]), member["host"] or "-", str(member["pid"] or "-")]
    waiting = member["waiting"]
    if waiting is None:
        return [*who, "-", "-", "-", "-", _STATES.get(state, "")]
    return [
        *who,
        member["last_call"] or "none",
        f"{waiting['collective_seconds'] + waiting['message_seconds']:.2f} s",
        counted(waiting["came_last"], "time"),
        f"{waiting['delay_seconds']:.2f} s",
        "straggler" if member["rank"] in stragglers else "",
    ]


def _ranks(numbers: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2, 5`."""
    ranks = sorted(numbers)
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ranks), lambda each: each[1] - each[0])
    ]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'' if len(ranks) == 1 else 's'} {text}"
