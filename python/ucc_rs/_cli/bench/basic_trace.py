"""What the entries of a trace in PARAM's basic format ask each rank to do."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from .sweep import COLLECTIVES, Case
from .trace import Action, Batch, Call, EmbeddingLookup, Gemm, Group, Trace, Wait
from .trace_entry import Entry, normalize_name, read_entries
from .trace_files import TraceFile

_MESSAGES = ("send", "isend", "recv", "irecv")
_COMMS = [
    *(name for name in COLLECTIVES if name not in ("incast", "multicast", "send_recv")),
    *_MESSAGES,
    *("batch_isend_irecv", "wait", "init"),
]
_NAMES = {normalize_name(name): name for name in _COMMS} | {
    "alltoallbase": "all_to_allv",
    "recvanysource": "recv",
}


def read_basic(path: Path, files: Sequence[TraceFile]) -> Trace:
    """`files` has one for each rank."""
    read = {file: read_entries(file) for file in dict.fromkeys(files)}
    entries = [read[file] for file in files]
    groups = _read_groups(entries, len(files))
    actions = [list(_read_actions(own, rank, groups)) for rank, own in enumerate(entries)]
    return Trace(path, list(groups.values()), actions, [file.path for file in read])


def _read_groups(files: Sequence[Sequence[Entry]], ranks: int) -> dict[str | None, Group]:
    groups: dict[str | None, Group] = {None: Group(None, range(ranks))}
    for entry in (entry for entries in files for entry in entries):
        if not entry.has("comms") or entry.word("comms") != "init":
            continue
        name, members = entry.identifier("pg_id"), entry.numbers("global_ranks")
        if name is None:
            raise entry.error('"pg_id" is missing')
        if len(set(members)) < len(members):
            raise entry.error('"global_ranks" names a rank twice')
        if max(members, default=0) >= ranks:
            raise entry.error(f'"global_ranks" has rank {max(members)}, and {ranks} ranks run')
        # PyTorch's traces leave the world group's list empty.
        group = Group(name, tuple(sorted(members or range(ranks))))
        if groups.setdefault(name, group) != group:
            raise entry.error(f"group {name!r} has other ranks in an earlier init")
    return groups


def _read_actions(
    entries: Sequence[Entry], rank: int, groups: dict[str | None, Group]
) -> Iterator[Action]:
    for entry in entries:
        if not entry.has("comms"):
            if not entry.has("compute"):
                raise entry.error('it has neither "comms" nor "compute"')
            yield _read_compute(entry)
            continue
        name = _NAMES.get(entry.word("comms"))
        if name is None:
            raise entry.unknown("comms", _COMMS)
        request, group = entry.identifier("req"), groups.get(entry.identifier("pg_id"))
        if group is None:
            raise entry.error(f'no "init" entry makes the group {entry.identifier("pg_id")!r}')
        if name == "init" or rank not in group.members:
            continue
        if name == "wait":
            yield Wait(request, group.name)
        elif name == "batch_isend_irecv":
            yield Batch(request)
        elif name not in _MESSAGES:
            yield Call(entry.location, _read_collective(entry, name, group), group, request)
        elif case := _read_message(entry, name.removeprefix("i"), group, rank):
            is_async, is_batched = name.startswith("i"), entry.is_true("use_batch")
            yield Call(entry.location, case, group, request, is_async, is_batched)


def _read_collective(entry: Entry, name: str, group: Group) -> Case:
    ranks = len(group.members)
    if entry.has("world_size") and (recorded := entry.number("world_size")) != ranks:
        advice = f" Run {recorded} ranks." if group.name is None else ""
        raise entry.error(f'"world_size" is {recorded}, and its group has {ranks} ranks.{advice}')
    if name == "barrier":
        return Case(name, "uint8", 0)
    dtype, n_in, n_out = entry.dtype(), entry.number("in_msg_size"), entry.number("out_msg_size")
    root = 0
    if name in ("reduce", "broadcast", "gather", "scatter") and entry.has("root"):
        root = _member(entry, "root", group)

    if name.startswith("all_to_all"):
        sends = _read_split(entry, "in_split", n_in, ranks)
        receives = _read_split(entry, "out_split", n_out, ranks)
        if len({*sends, *receives}) == 1:
            return Case(name, dtype, n_in)
        return Case(name, dtype, max(n_in, n_out), sends=sends, receives=receives)
    # As in PARAM, only these must have both sizes right. Recorders differ on the others.
    if name == "all_gather_base" and n_out != n_in * ranks:
        raise entry.error(f'on {ranks} ranks, "out_msg_size" must be {n_in * ranks}, not {n_out}')
    if name.startswith("reduce_scatter") and n_in != n_out * ranks:
        raise entry.error(f'on {ranks} ranks, "in_msg_size" must be {n_out * ranks}, not {n_in}')
    if name == "scatter":
        return Case(name, dtype, n_out * ranks, root)
    return Case(name, dtype, n_in * ranks if "gather" in name else n_in, root)


def _read_split(entry: Entry, key: str, total: int, ranks: int) -> tuple[int, ...]:
    split = entry.numbers(key)
    if not split and total % ranks:
        raise entry.error(f'{total} elements do not divide among {ranks} ranks. Give "{key}".')
    if split and (len(split), sum(split)) != (ranks, total):
        raise entry.error(
            f'"{key}" must have {ranks} counts that add up to {total}, '
            f"not {len(split)} that add up to {sum(split)}"
        )
    return split or (total // ranks,) * ranks


def _read_message(entry: Entry, name: str, group: Group, rank: int) -> Case | None:
    """None if the entry is another rank's."""
    source, destination = _member(entry, "src_rank", group), _member(entry, "dst_rank", group)
    if source == destination:
        raise entry.error('"src_rank" and "dst_rank" are the same')
    owner, peer = (source, destination) if name == "send" else (destination, source)
    elements = max(entry.number("in_msg_size"), entry.number("out_msg_size"))
    return Case(name, entry.dtype(), elements, peer) if group.members[owner] == rank else None


def _member(entry: Entry, key: str, group: Group) -> int:
    if (rank := entry.number(key)) not in group.members:
        raise entry.error(f'"{key}" is {rank}, not one of its group\'s {len(group.members)} ranks')
    return group.members.index(rank)


def _read_compute(entry: Entry) -> Gemm | EmbeddingLookup:
    count = entry.number("count") if entry.has("count") else 1
    if entry.word("compute") == "emblookup":
        direction = entry.word("direction") if entry.has("direction") else "forward"
        if direction not in ("forward", "backward"):
            raise entry.unknown("direction", ["forward", "backward"])
        keys = ("num_emb_tables", "num_embs", "emb_dim", "batch_size", "bag_size")
        tables, rows, width, batch, bag = (entry.number(key, 1) for key in keys)
        return EmbeddingLookup(tables, rows, width, batch, bag, direction == "backward", count)
    if entry.word("compute") != "gemm":
        raise entry.unknown("compute", ["gemm", "emb_lookup"])
    if entry.dtype() == "bool":
        raise entry.error('a gemm\'s "dtype" cannot be bool')
    if entry.has("mm_dim") or not entry.has("mm0_dim0"):
        rows = entry.number("mm_dim")
        return Gemm(entry.dtype(), rows, rows, rows, count)
    rows, inner = entry.number("mm0_dim0"), entry.number("mm0_dim1")
    if entry.number("mm1_dim0") != inner:
        raise entry.error('"mm0_dim1" and "mm1_dim0" must be equal')
    return Gemm(entry.dtype(), rows, inner, entry.number("mm1_dim1"), count)
