"""Random programs of mixed calls give what a single process computes."""

import random
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness import model
from harness.calls import STYLES, Call, Case, finish
from harness.layouts import LAYOUTS, Watched
from harness.operations import OPERATIONS
from harness.rank import subgroup

SIZE = 4
GROUPS = [(0, 1, 2, 3), (0, 1), (1, 2, 3), (0, 2, 3), (2,)]
SHAPES = [(0,), (1,), (3,), (7, 3), (2, 3, 4, 5), (1025,), (130, 67), (70_001,)]
CARRIED_SHAPE = (90, 101)


@dataclass(frozen=True)
class Step:
    members: tuple[int, ...]
    case: Case
    styles: tuple[str, ...]
    layouts: tuple[tuple[str, str], ...]
    carried: bool
    """The call works on its group's carried tensor, so it needs the earlier calls' results."""


@st.composite
def steps(draw):
    carried = draw(st.integers(0, 3)) == 0
    dtype = torch.int64 if carried else draw(st.sampled_from(list(model.OPS_OF)))
    names = ["all_reduce", "reduce", "broadcast"] if carried else list(OPERATIONS)
    case = Case(
        operation=draw(st.sampled_from(names)),
        shape=draw(st.sampled_from(SHAPES)),
        dtype=dtype,
        op=draw(st.sampled_from(model.OPS_OF[dtype])),
        root=draw(st.integers(0, SIZE - 1)),
        seed=draw(st.integers(0, 99)),
    )
    layout = st.sampled_from(LAYOUTS)
    return Step(
        members=draw(st.sampled_from(GROUPS)),
        case=case,
        styles=draw(st.tuples(*[st.sampled_from(STYLES[1:])] * SIZE)),
        layouts=draw(st.tuples(*[st.tuples(layout, layout)] * SIZE)),
        carried=carried,
    )


# A round is some async steps and then a blocking one. Nothing is waited for until the program ends.
programs = st.lists(st.lists(steps(), min_size=1, max_size=6), min_size=1, max_size=3)


def first_carried(rank):
    return model.values(CARRIED_SHAPE, torch.int64, "SUM", rank)


def last_carried(program, members):
    """Every member's carried tensor after the program, computed in one process."""
    tensors = [first_carried(rank) for rank in members]
    for step in (step for round_ in program for step in round_):
        if step.carried and step.members == members:
            case, root = step.case, step.case.root % len(members)
            if case.operation == "reduce":
                tensors[root] = model.reduced(case.op, tensors)
            elif case.operation == "all_reduce":
                tensors = [model.reduced(case.op, tensors)] * len(members)
            else:
                tensors = [tensors[root]] * len(members)
    return tensors


def interleaved(round_, order):
    """The steps in a random order that keeps each group's own steps in sequence."""
    turns = order.sample([step.members for step in round_], len(round_))
    queues = {members: [step for step in round_ if step.members == members] for members in turns}
    return [queues[members].pop(0) for members in turns]


def start_carried(case, tensor, group, async_op):
    op, root = getattr(dist.ReduceOp, case.op), case.root % group.size()
    if case.operation == "all_reduce":
        return dist.all_reduce(tensor, op, group, async_op)
    if case.operation == "reduce":
        return dist.reduce(tensor, op=op, group=group, async_op=async_op, group_dst=root)
    return dist.broadcast(tensor, group=group, async_op=async_op, group_src=root)


def execute(program, order_seed, rank):
    order = random.Random(order_seed * SIZE + rank)
    groups = {members: group for members in GROUPS if (group := subgroup(*members))}
    carried = {members: Watched(first_carried(rank), order.choice(LAYOUTS)) for members in groups}
    endings = []

    def start(step, style):
        group = groups[step.members]
        if not step.carried:
            input_layout, output_layout = step.layouts[rank]
            case = replace(step.case, input_layout=input_layout, output_layout=output_layout)
            endings.append(partial(Call(case, group).start(style).finish, style))
        elif work := start_carried(
            step.case, carried[step.members].tensor, group, style != "blocking"
        ):
            endings.append(partial(finish, work, style))

    for *background, last in program:
        for step in interleaved([step for step in background if rank in step.members], order):
            start(step, step.styles[rank])
        if rank in last.members:
            start(last, "blocking")
    for end in order.sample(endings, len(endings)):
        end()
    for members, watched in carried.items():
        expected = last_carried(program, members)[members.index(rank)]
        watched.assert_holds(expected, f"the carried tensor of group {members}")


@pytest.mark.slow
@pytest.mark.ranks(SIZE)
@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    # The ranks are meant to be shared between examples.
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(program=programs, order_seed=st.integers(0, 999))
def test_a_mixed_program_equals_the_single_process_model(world, program, order_seed):
    world.run(lambda rank, size: execute(program, order_seed, rank), seconds=20)
