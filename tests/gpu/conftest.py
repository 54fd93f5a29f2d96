"""The mark `routes`, which gives a test a `placement` on each route for a job of its own."""

from dataclasses import replace

from harness import device

_ONE_QUEUE = "-1queue"


def pytest_configure(config):
    config.addinivalue_line(
        "markers", f"routes(*names, size=2): as device.on_route has them, or ending in {_ONE_QUEUE}"
    )


def _placement(name, gpu, size=2):
    placement = device.on_route(name.removesuffix(_ONE_QUEUE), gpu, size)
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1" if name.endswith(_ONE_QUEUE) else "8"}
    return replace(placement.with_environment(queues), name=f"{size}gpus-{name}")


def pytest_generate_tests(metafunc):
    marks = list(metafunc.definition.iter_markers("routes"))
    if not marks:
        return
    gpu = "cuda" if metafunc.config.getoption("cuda") else "fake-nvidia"
    placements = [_placement(name, gpu, **mark.kwargs) for mark in marks for name in mark.args]
    if gpu == "cuda":
        # A machine with GPUs may have neither UCX nor the right to make namespaces.
        placements = [placement for placement in placements if placement.is_one_host]
    metafunc.parametrize("placement", placements, ids=lambda placement: placement.name)
