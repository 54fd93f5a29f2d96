"""The harness notices what it is there to notice."""

import os
import time

import pytest
import torch

from harness.job import RankError
from harness.layouts import LAYOUTS, Watched


@pytest.mark.deadline
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda: 1 / 0, "(?s)rank 1 raised.*ZeroDivisionError"),
        (lambda: os._exit(3), "rank 1 died with exit code 3"),
        (lambda: time.sleep(600), "(?s)rank 1 did not finish.*test_harness.py"),
    ],
    ids=["exception", "crash", "hang"],
)
def test_a_faulty_rank_is_reported_and_replaced(fresh, fault, report):
    job = fresh(2, join=False)
    with pytest.raises(RankError, match=report):
        job.run(lambda rank, size: rank == 1 and fault(), seconds=2)
    assert job.run(lambda rank, size: (rank, size)) == [(0, 2), (1, 2)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_inside_or_beside_a_watched_tensor_is_seen(layout):
    content = torch.arange(120.0).view(2, 3, 4, 5)
    for position in (0, -1):
        watched = Watched(content, layout)
        assert torch.equal(watched.tensor, content)
        watched.assert_holds(content)
        with torch.inference_mode():
            offset = watched.tensor.storage_offset() + position
            watched.tensor.detach().as_strided((), (), offset).fill_(-1)
        with pytest.raises(AssertionError, match="wrong bytes"):
            watched.assert_holds(content)
