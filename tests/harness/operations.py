"""Each torch.distributed operation, as its arguments and the results that they should get.

An entry takes a `Call` and returns a function of `group` and `async_op`.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _coalescing_manager

OPERATIONS = {}
REDUCTIONS = []
NEED_A_DIMENSION = []


def operation(*, reduces=False, splits=False):
    def register(build):
        OPERATIONS[build.__name__] = build
        if reduces:
            REDUCTIONS.append(build.__name__)
        if splits:
            NEED_A_DIMENSION.append(build.__name__)
        return build

    return register


def _joined(parts):
    """torch.cat for every dtype; parts with no dimension are stacked."""
    flat = torch.cat([part.contiguous().view(-1).view(torch.uint8) for part in parts])
    rows = sum(len(part) if part.dim() else 1 for part in parts)
    return flat.view(parts[0].dtype).view(rows, *parts[0].shape[1:])


def _stacked(parts):
    return _joined(parts).view(len(parts), *parts[0].shape)


def _coalesced(starts):
    def start(group, async_op):
        with _coalescing_manager(group, async_ops=async_op) as region:
            for one in starts:
                one(group=group)
        return region.works

    return start


@operation()
def barrier(call):
    return dist.barrier


@operation()
def broadcast(call):
    sent = call.part(call.root)
    tensor = call.input(sent) if call.is_root else call.output(sent)
    return partial(dist.broadcast, tensor, group_src=call.root)


@operation(reduces=True)
def all_reduce(call, index=0, uneven=None):
    mine = call.part(call.rank, index, uneven=uneven)
    tensor = call.output(call.total(index, uneven=uneven), initial=mine)
    return partial(dist.all_reduce, tensor, call.op)


@operation(reduces=True)
def reduce(call):
    mine = call.part(call.rank)
    tensor = call.output(call.total(), initial=mine) if call.is_root else call.input(mine)
    return partial(dist.reduce, tensor, op=call.op, group_dst=call.root)


@operation()
def all_gather(call):
    outputs = [call.output(call.part(source)) for source in call.ranks]
    return partial(dist.all_gather, outputs, call.input(call.part(call.rank)))


@operation(splits=True)
def all_gather_uneven(call):
    parts = [call.part(source, uneven=source) for source in call.ranks]
    outputs = [call.output(part) for part in parts]
    return partial(dist.all_gather, outputs, call.input(parts[call.rank]))


@operation()
def all_gather_into_tensor(call, index=0, uneven=None, join=_joined):
    parts = [call.part(source, index, uneven=uneven) for source in call.ranks]
    output = call.output(join(parts))
    return partial(dist.all_gather_into_tensor, output, call.input(parts[call.rank]))


@operation()
def all_gather_stacked(call):
    return all_gather_into_tensor(call, join=_stacked)


@operation()
def all_gather_in_place(call):
    parts = [call.part(source) for source in call.ranks]
    initial = _stacked([parts[call.rank]] * call.size)
    output = call.output(_stacked(parts), initial=initial)
    return partial(dist.all_gather_into_tensor, output, output[call.rank])


@operation(reduces=True)
def reduce_scatter(call):
    inputs = [call.input(call.part(call.rank, target)) for target in call.ranks]
    return partial(dist.reduce_scatter, call.output(call.total(call.rank)), inputs, call.op)


@operation(reduces=True, splits=True)
def reduce_scatter_uneven(call):
    inputs = [call.input(call.part(call.rank, target, uneven=target)) for target in call.ranks]
    output = call.output(call.total(call.rank, uneven=call.rank))
    return partial(dist.reduce_scatter, output, inputs, call.op)


@operation(reduces=True)
def reduce_scatter_tensor(call, index=0, uneven=None, join=_joined):
    parts = [call.part(call.rank, (index, target), uneven=uneven) for target in call.ranks]
    output = call.output(call.total((index, call.rank), uneven=uneven))
    return partial(dist.reduce_scatter_tensor, output, call.input(join(parts)), call.op)


@operation(reduces=True)
def reduce_scatter_stacked(call):
    return reduce_scatter_tensor(call, join=_stacked)


@operation(reduces=True)
def reduce_scatter_in_place(call):
    before = [call.part(call.rank, target) for target in call.ranks]
    after = [*before[: call.rank], call.total(call.rank), *before[call.rank + 1 :]]
    tensor = call.output(_stacked(after), initial=_stacked(before))
    return partial(dist.reduce_scatter_tensor, tensor[call.rank], tensor, call.op)


@operation()
def gather(call):
    outputs = [call.output(call.part(source)) for source in call.ranks] if call.is_root else None
    return partial(dist.gather, call.input(call.part(call.rank)), outputs, group_dst=call.root)


if hasattr(dist, "gather_single"):

    @operation()
    def gather_single(call):
        whole = _stacked([call.part(source) for source in call.ranks])
        output = call.output(whole) if call.is_root else None
        mine = call.input(call.part(call.rank))
        return partial(dist.gather_single, mine, output, group_dst=call.root)


@operation()
def scatter(call):
    inputs = [call.input(call.part(target)) for target in call.ranks] if call.is_root else None
    return partial(dist.scatter, call.output(call.part(call.rank)), inputs, group_src=call.root)


def _exchanged_parts(call, *, even):
    def part(source, target):
        return call.part(source, target, uneven=None if even else source + 2 * target)

    received = [part(peer, call.rank) for peer in call.ranks]
    return received, [part(call.rank, peer) for peer in call.ranks]


@operation()
def all_to_all(call, even=True):
    received, sent = _exchanged_parts(call, even=even)
    return partial(dist.all_to_all, [*map(call.output, received)], [*map(call.input, sent)])


@operation(splits=True)
def all_to_all_uneven(call):
    return all_to_all(call, even=False)


@operation()
def all_to_all_single(call):
    received, sent = _exchanged_parts(call, even=True)
    output = call.output(_joined(received))
    return partial(dist.all_to_all_single, output, call.input(_joined(sent)))


@operation(splits=True)
def all_to_all_single_uneven(call):
    received, sent = _exchanged_parts(call, even=False)
    output, input_ = call.output(_joined(received)), call.input(_joined(sent))
    return partial(dist.all_to_all_single, output, input_, [*map(len, received)], [*map(len, sent)])


@operation(reduces=True, splits=True)
def all_reduce_coalesced(call):
    tensors = [
        call.output(
            call.total(index, uneven=index), initial=call.part(call.rank, index, uneven=index)
        )
        for index in range(4)
    ]
    return partial(dist.all_reduce_coalesced, tensors, call.op)


@operation(splits=True)
def all_gather_coalesced(call):
    parts = [
        [call.part(source, index, uneven=index) for index in range(4)] for source in call.ranks
    ]
    outputs = [[*map(call.output, of_source)] for of_source in parts]
    return partial(dist.all_gather_coalesced, outputs, [*map(call.input, parts[call.rank])])


@operation(reduces=True, splits=True)
def coalescing_all_reduce(call):
    return _coalesced([all_reduce(call, index, uneven=index) for index in range(4)])


@operation(splits=True)
def coalescing_all_gather(call):
    return _coalesced([all_gather_into_tensor(call, index, uneven=index) for index in range(4)])


@operation(reduces=True, splits=True)
def coalescing_reduce_scatter(call):
    return _coalesced([reduce_scatter_tensor(call, index, uneven=index) for index in range(4)])


def _ring(call):
    after, before = (call.rank + 1) % call.size, (call.rank - 1) % call.size
    return call.input(call.part(call.rank)), after, call.output(call.part(before)), before


def _wait_unless(async_op, works):
    if not async_op:
        for work in works:
            work.wait()
    return works


@operation()
def send_recv(call):
    sent, after, received, before = _ring(call)

    def start(group, async_op):
        # PyTorch refuses a blocking send to oneself.
        if async_op or call.size == 1:
            send = dist.isend(sent, group=group, group_dst=after)
            return _wait_unless(
                async_op, [send, dist.irecv(received, group=group, group_src=before)]
            )
        if call.is_root:
            dist.send(sent, group=group, group_dst=after)
        dist.recv(received, group=group, group_src=before)
        if not call.is_root:
            dist.send(sent, group=group, group_dst=after)
        return None

    return start


@operation()
def batch_isend_irecv(call):
    sent, after, received, before = _ring(call)

    def start(group, async_op):
        batch = [
            dist.P2POp(dist.irecv, received, group=group, group_peer=before),
            dist.P2POp(dist.isend, sent, group=group, group_peer=after),
        ]
        return _wait_unless(async_op, dist.batch_isend_irecv(batch))

    return start
