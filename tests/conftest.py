"""The `world` and `fresh` fixtures, through which tests reach real ranks."""

import functools
import os
from collections import Counter

import pytest

pytest.register_assert_rewrite("harness")

from harness import device  # noqa: E402
from harness.command_server import Command  # noqa: E402
from harness.job import Job  # noqa: E402
from harness.needs import LEFT_OUT, need_megatron  # noqa: E402
from harness.placement import CLUSTERS, Placement, one_host  # noqa: E402

pytest_plugins = ["harness.scheduling"]

# Every test that takes `world` runs on each of these, unless its marks narrow them.
PLACEMENTS = [one_host(size) for size in (1, 2, 3, 4, 7)] + CLUSTERS
# To save time, a test without the mark `every_cluster` gets only these of the clusters.
FEW_CLUSTERS = ("2+2-native", "3+1-ucc", "1+1+1-native")


def pytest_addoption(parser):
    parser.addoption(
        "--backend", default="ucc_rs", help="run on another backend, to check a test itself"
    )
    parser.addoption(
        "--one-placement", action="store_true", help="for each case, one on CPUs and one on GPUs"
    )
    parser.addoption("--cuda", action="store_true", help="only the tests on GPUs, on real ones")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): only worlds of these sizes")
    config.addinivalue_line("markers", "one_host: only worlds whose ranks share memory")
    config.addinivalue_line("markers", "every_cluster: each cluster under both engines")
    config.addinivalue_line("markers", "every_device: also with tensors on GPUs, on each route")
    config.addinivalue_line("markers", "only(*names): the other placements share these ones' code")
    config.addinivalue_line("markers", "gpus(*routes): only with tensors on GPUs, on these routes")
    config.addinivalue_line("markers", "slow: left out of `make check`")
    config.addinivalue_line("markers", "megatron: needs megatron-core")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")


def _device_placements(config, routes=()):
    every = device.placements("cuda" if config.getoption("cuda") else "fake-nvidia")
    return [each for each in every if not routes or each.name.endswith(routes)]


def pytest_generate_tests(metafunc):
    is_on_cuda = metafunc.config.getoption("cuda")
    on_gpus = metafunc.definition.get_closest_marker("gpus")
    if on_gpus and "placement" in metafunc.fixturenames:
        placements = _device_placements(metafunc.config, on_gpus.args)
        metafunc.parametrize("placement", placements, ids=lambda placement: placement.name)
    if "world" not in metafunc.fixturenames:
        return
    placements = PLACEMENTS
    if not metafunc.definition.get_closest_marker("every_cluster"):
        placements = [each for each in placements if each.is_one_host or each.name in FEW_CLUSTERS]
    if on_gpus:
        placements = _device_placements(metafunc.config, on_gpus.args)
    if sizes := metafunc.definition.get_closest_marker("ranks"):
        placements = [placement for placement in placements if placement.size in sizes.args]
    else:
        # On one host, four ranks run no code that three and seven do not.
        placements = [placement for placement in placements if placement.name != "4ranks"]
    if metafunc.definition.get_closest_marker("one_host"):
        placements = [placement for placement in placements if placement.is_one_host]
    if metafunc.definition.get_closest_marker("every_device"):
        on_devices = _device_placements(metafunc.config)
        placements = placements + [
            each for each in on_devices if not sizes or each.size in sizes.args
        ]
    if (only := metafunc.definition.get_closest_marker("only")) and not is_on_cuda:
        by_name = {placement.name: placement for placement in placements}
        placements = [by_name[name] for name in only.args]
    metafunc.parametrize("world", placements, indirect=True, ids=lambda placement: placement.name)


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def _placement(item):
    placements = (value for value in _parameters(item).values() if isinstance(value, Placement))
    return next(placements, one_host(1))


def _on_one_placement(items):
    """Of the items that differ only in their placement or engine, the first with several ranks."""
    chosen = {}
    for item in sorted(items, key=lambda item: _placement(item).size == 1):
        others = [
            id(value)
            for name, value in _parameters(item).items()
            if name != "engine" and not isinstance(value, Placement)
        ]
        chosen.setdefault((item.function, bool(_placement(item).devices), *others), item)
    return filter(set(chosen.values()).__contains__, items)


def pytest_collection_modifyitems(config, items):
    if config.getoption("cuda"):
        items[:] = (item for item in items if "cuda" in _placement(item).devices)
    if config.getoption("one_placement"):
        items[:] = _on_one_placement(items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("megatron"):
        need_megatron()


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.items():
        if LEFT_OUT in reason:
            terminalreporter.line(f"{reason.removeprefix('Skipped: ')}: {count} tests", yellow=True)


@pytest.fixture(scope="session")
def command():
    """Runs `ucc-rs WORDS` without the wait for PyTorch."""
    runner = Command()
    yield runner
    runner.stop()


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def new_job(pytestconfig, tmp_path_factory):
    return functools.partial(
        Job,
        backend=pytestconfig.getoption("backend"),
        new_folder=lambda: tmp_path_factory.mktemp("job"),
    )


@pytest.fixture(scope="session")
def shared_jobs():
    jobs = {}
    yield jobs
    for job in jobs.values():
        job.stop()


@pytest.fixture
def world(request, shared_jobs, new_job):
    """Long-lived ranks that have joined the world group. A test must leave that group healthy."""
    if request.param not in shared_jobs:
        # A worker gets a placement's tests in one run, and idle ranks hold gigabytes.
        while shared_jobs and hasattr(request.config, "workerinput"):
            shared_jobs.popitem()[1].stop()
        shared_jobs[request.param] = new_job(request.param)
    return shared_jobs[request.param]


@pytest.fixture
def fresh(new_job):
    """Makes ranks for this test alone: `fresh(size or placement, **environment)`.

    `per_rank` maps ranks to variables of their own. A value of None unsets a variable.
    """
    jobs = []

    def start(where, *, join=True, per_rank=None, **environment):
        placement = one_host(where) if isinstance(where, int) else where
        jobs.append(new_job(placement.with_environment(environment, per_rank), join=join))
        return jobs[-1]

    yield start
    for job in jobs:
        job.stop()
