"""A pytest plugin that decides which tests run at the same time on pytest-xdist's workers.

A test runs only beside tests of its own kind:

- Unmarked tests give the same result however slowly they run.
- `deadline` tests mostly sleep, and must react within a second or so when they wake.
- `alone` tests have such a deadline and also keep the cores busy. They run one at a time.
"""

import fcntl
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

_KINDS = ("unmarked", "deadline", "alone")
# These start processes that serve a whole file.
_FILE_FIXTURES = {"eight_ranks", "four_ranks", "two_hosts", "machines"}


def pytest_configure(config):
    config.addinivalue_line("markers", "deadline: runs only beside others that mostly sleep")
    config.addinivalue_line("markers", "alone: runs beside no other test")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two for each core, as ranks often wait. Each worker costs memory and seconds to start."""
    return min(2 * len(os.sched_getaffinity(0)), 8)


def _is_worker(config):
    return hasattr(config, "workerinput")


def _kind(item):
    return next(filter(item.get_closest_marker, reversed(_KINDS)), "unmarked")


def _group(item):
    """Tests that share long-lived processes go to one worker, so that these start only once."""
    if _kind(item) != "unmarked":
        return None
    if "world" in item.fixturenames:
        return item.callspec.params["world"].name
    return min(_FILE_FIXTURES.intersection(item.fixturenames), default=None)


# First, because xdist reads the groups in the same hook.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not _is_worker(config):
        return (yield)
    for item in items:
        if group := _group(item):
            item.add_marker(pytest.mark.xdist_group(group))
    yield
    # The cores idle at each change of kind. Groups take longest, so they start first.
    items.sort(key=lambda item: (_KINDS.index(_kind(item)), _group(item) is None))


@contextmanager
def among_its_kind(folder, kind):
    """Waits until no process holds another kind in `folder`, and holds this one."""
    with (folder / f"{kind}.lock").open("w") as held:
        # Whoever waits keeps the queue's lock, so that later tests cannot starve it.
        with (folder / "queue.lock").open("w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            for other in _KINDS:
                if other != kind or kind == "alone":
                    with (folder / f"{other}.lock").open("w") as running:
                        fcntl.flock(running, fcntl.LOCK_EX)
            fcntl.flock(held, fcntl.LOCK_SH)
        try:
            yield
        finally:
            # Closing would not unlock it while a forked child has the descriptor.
            fcntl.flock(held, fcntl.LOCK_UN)


# First, so that the wait does not count towards the test's timeout.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    if not _is_worker(item.config):
        return (yield)
    # Each worker's temporary folder lies in that of the run.
    with among_its_kind(Path(item.config.getoption("basetemp")).parent, _kind(item)):
        return (yield)
