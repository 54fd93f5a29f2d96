"""Gives a host the hardware that this machine lacks, by mounting files over its sysfs."""

import os

from harness.needs import fail_or_skip

GPU_UUIDS = ["GPU-00000000000000aa", "GPU-00000000000000bb"]


def two_cpus():
    """The first and the last CPU that the tests may use."""
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        fail_or_skip("the tests of binding, which need two CPUs")
    return min(cpus), max(cpus)


def make_two_sockets(host, folder):
    """Node i gets `two_cpus()[i]` as its one core, the NIC of eth{i}, and AMD's GPU 1 - i."""
    cpus = two_cpus()
    files = {"devices/system/cpu/online": f"{cpus[0]},{cpus[1]}"}
    mounts = [*files, "devices/system/node", "bus/pci/devices"]
    for node, cpu in enumerate(cpus):
        siblings = f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        mounts.append(siblings)
        files |= {siblings: cpu, f"devices/system/node/node{node}/cpulist": cpu}
        gpu = {"class": "0x038000", "vendor": "0x1002", "unique_id": GPU_UUIDS[1 - node][4:]}
        nic = {"class": "0x020000", "vendor": "0x15b3", f"net/eth{node}": ""}
        for bus, facts in [(0xC1 - node, gpu), (0xD0 + node, nic)]:
            for name, text in {**facts, "device": "0x1000", "numa_node": node}.items():
                files[f"bus/pci/devices/0000:{bus:02x}:00.0/{name}"] = text
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    host.shell("\n".join(f"mount --bind '{folder / name}' /sys/{name}" for name in mounts))
