"""Real machines' descriptions, against the facts in the SOURCES.md that comes with them."""

import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness.commands import UCC_RS, refusal, run, topo_json
from harness.needs import need_topology_samples
from ucc_rs import topology

XML = ["eas-tioga", "coral-lassen", "nvidiaDGX2", "24em64t-2n6c2t-pci"]
SYSFS = [
    "32em64t-2n8c+dax+nvme+mic+dimms",
    "32amd64-4s2n4c-cgroup2",
    "nvidiagpunumanodes",
    "128arm-2pa2n8cluster4co",
]
# These two are not in the tables.
FORMAT_1, NO_PACKAGE_IDS = "coral-lassen-hwloc1", "20s390-2g6s4c"


@pytest.fixture(autouse=True)
def every_gpu_visible(monkeypatch):
    for runtime in ("CUDA", "ROCR", "HIP"):
        monkeypatch.delenv(f"{runtime}_VISIBLE_DEVICES", raising=False)


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    samples = need_topology_samples()
    paths = {name: samples / "hwloc-xml" / f"{name}.xml" for name in XML}
    paths[FORMAT_1] = samples / "hwloc-xml" / f"{FORMAT_1}.xml"
    for name in [*SYSFS, NO_PACKAGE_IDS]:
        folder = tmp_path_factory.mktemp("sysfs")
        subprocess.run(["tar", "-C", folder, "-xf", samples / f"sysfs/{name}.tar.bz2"], check=True)
        [paths[name]] = folder.iterdir()
    return paths


def table(*first_titles):
    """The rows of the table of SOURCES.md whose titles start like this."""
    for block in (need_topology_samples() / "SOURCES.md").read_text().split("\n\n"):
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines()]
        if tuple(rows[0][: len(first_titles)]) == first_titles:
            return rows[2:]
    raise LookupError(first_titles)


def ids(text):
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return [each for ends in ranges for each in range(ends[0], ends[-1] + 1)]


def devices(text):
    nodes = re.findall(r"node (\d+): ([^<]+)", text)
    found = sorted((pci, int(node)) for node, addresses in nodes for pci in addresses.split(", "))
    return [(index, *device) for index, device in enumerate(found)]


@pytest.mark.slow
@pytest.mark.parametrize("name", XML + SYSFS)
def test_each_machine_has_its_known_facts(machines, name):
    counts = {row[0]: row[1:] for row in table("Machine", "CPUs")}
    assert counts.keys() == {*XML, *SYSFS}
    cpus, cpu_ids, cores, packages, nodes, l3_regions, gpus, nics = counts[name]
    found = topo_json("--from", machines[name])
    kinds = ["cpus", "cores", "packages", "l3_regions", "gpus", "nics"]
    expected = [cpus, cores, packages, l3_regions, gpus, nics]
    assert [str(len(found[kind])) for kind in kinds] == expected
    assert found["cpus"] == ids(cpu_ids)
    assert [node["id"] for node in found["numa_nodes"]] == ids(nodes)
    assert sorted(cpu for node in found["numa_nodes"] for cpu in node["cpus"]) == ids(cpu_ids)
    [row] = [row for row in table("Machine", "GPUs by NUMA node") if row[0] == name]
    for kind, text in [("gpus", row[1]), ("nics", row[2])]:
        assert [(each["index"], each["pci"], each["numa"]) for each in found[kind]] == devices(text)


def test_format_1_gives_the_machine_that_format_2_does(machines):
    old, new = (topo_json("--from", machines[name]) for name in (FORMAT_1, "coral-lassen"))
    kinds = ["cpus", "cores", "packages", "l3_regions"]
    assert [len(old[kind]) for kind in kinds] == [160, 40, 2, 20]
    assert [node["id"] for node in old["numa_nodes"]] == [0, 8, 252, 253, 254, 255]
    assert old["numa_nodes"][0]["distances"]["8"] == 40
    for kind in ("gpus", "nics"):
        assert [(d["pci"], d["numa"]) for d in old[kind]] == [
            (d["pci"], d["numa"]) for d in new[kind]
        ]


def test_ranks_beside_two_ports_of_one_model_take_one_each(machines):
    found = topo_json("--from", machines["coral-lassen"], "--plan", 4)
    taken = [found["nics"][share["nic"]]["pci"] for share in found["plan"]]
    assert taken == ["0003:01:00.0", "0003:01:00.1", "0033:01:00.0", "0033:01:00.1"]


def test_packages_with_no_ids_are_found(machines):
    packages = topo_json("--from", machines[NO_PACKAGE_IDS])["packages"]
    assert [package["id"] for package in packages] == list(range(8))
    assert sorted(cpu for package in packages for cpu in package["cpus"]) == list(range(20))


@pytest.mark.parametrize("flags", [[], ["--plan", 8], ["--plan", 8, "--brief"]])
def test_another_machines_text_says_nothing_of_this_process(machines, flags):
    result = run(UCC_RS, "topo", "--from", machines["eas-tioga"], *flags)
    assert result.stderr == "" and not re.search(r"PID|process|\*", result.stdout)
    last = "7 7 40-47,104-111 0000:dd:00.0 (hsi3)"
    assert (result.stdout.splitlines()[-1].split() == last.split()) == bool(flags)
    saved = topo_json("--from", machines["eas-tioga"], *flags[:2])
    assert saved["suggested_gpu"] == 0 and "span the regions" in saved["warnings"][0]


def test_tioga_gives_olcfs_whole_table(machines):
    rows = table("NUMA node", "Cores")
    assert [int(row[-1]) for row in rows] == [4, 5, 2, 3, 6, 7, 0, 1]
    found = topo_json("--from", machines["eas-tioga"], "--plan", 8)
    plan = found["plan"]
    for node, _, cpus, pci, gpu in rows:
        nic = found["nics"][plan[int(gpu)].pop("nic")]
        assert nic["numa"] == int(node) and nic["interfaces"][0].startswith("hsi")
        assert plan[int(gpu)] == {"rank": int(gpu), "cpus": ids(cpus), "gpu": int(gpu)}
        for cpu in ids(cpus):
            seen = topology.read(machines["eas-tioga"], cpus=[cpu])
            assert seen.gpus[seen.suggested_gpu].pci == pci
            assert seen.suggested_device == int(gpu)
            assert seen.nics[seen.nearest_nic].numa == int(node)


def test_the_brief_form_is_the_one_that_olcfs_users_know(machines):
    command = [UCC_RS, "topo", "--brief", "--from", machines["eas-tioga"], "--cpus"]
    result = run(*command, "41-47")
    assert result.stderr == ""
    assert re.sub(r"PID \d+", "PID 4242", result.stdout).splitlines() == [
        "core affinity for PID 4242: 41 42 43 44 45 46 47",
        "Suggested GPU for PID 4242: 7",
        "Nearest NIC for PID 4242: 0000:dd:00.0 (hsi3)",
    ]
    assert "span the regions of several GPUs (6-7)" in run(*command, "39-47").stderr
    narrowed = run(*command, "41-47", ROCR_VISIBLE_DEVICES="6,7")
    assert ": 7 (device 1 to this process)\n" in narrowed.stdout


def test_the_tree_marks_what_the_process_may_use(machines, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "7")
    tree = str(topology.read(machines["eas-tioga"], cpus="41-43"))
    assert re.findall(r"[ +](\d+)\*\+", tree) == ["41", "42", "43"]
    assert re.findall(r"GPU (\d)\*", tree) == ["7"]
    parts = ["- Package", "- NUMA node", "- L3 region", "- GPU", "- NIC"]
    assert [tree.count(part) for part in parts] == [1, 4, 8, 8, 5]


def test_a_batch_jobs_cpuset_bounds_its_plan(machines):
    found = topo_json("--from", machines["32amd64-4s2n4c-cgroup2"], "--plan", 3)
    assert found["affinity"] == found["memory_nodes"] == ids("0-5")
    assert [share["cpus"] for share in found["plan"]] == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("name", ["eas-tioga", "coral-lassen", "nvidiaDGX2", "24em64t-2n6c2t-pci"])
def test_a_rank_for_each_gpu_stays_on_its_gpus_node(machines, name):
    seen = topology.read(machines[name])
    nodes = {node.id: node.cpus for node in seen.numa_nodes}
    for share, gpu in zip(seen.plan(len(seen.gpus)), seen.gpus, strict=True):
        assert share.cpus and set(share.cpus) <= set(nodes[gpu.numa])


def test_a_uuid_from_the_file_selects_its_gpu(machines, monkeypatch):
    text = machines["coral-lassen"].read_text()
    uuids = re.findall(r'"NVIDIAUUID" value="([^"]+)"', text)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{uuids[0]},{uuids[3]}")
    seen = topology.read(machines["coral-lassen"], cpus="175")
    assert (seen.suggested_gpu, seen.suggested_device) == (3, 1)


@pytest.mark.parametrize("visible", ["2,1", "1gpu2,2ampere", "3, +1 ,0", "2,,1", "1,-1,2", "1,1"])
def test_a_list_of_devices_means_what_it_means_to_pytorch(machines, monkeypatch, visible):
    from torch.cuda import _parse_visible_devices

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    plan = topology.read(machines["nvidiaDGX2"]).plan(4)
    used = list(dict.fromkeys(share.gpu for share in plan if share.gpu is not None))
    assert used == _parse_visible_devices()


@pytest.mark.parametrize("name", XML + SYSFS)
def test_saved_json_reads_back(machines, name, tmp_path):
    saved = tmp_path / "saved.json"
    original = topology.read(machines[name]).to_json(5)
    saved.write_text(json.dumps(json.loads(original), indent=2, sort_keys=True))
    assert topology.read(saved).to_json() == original


@pytest.mark.parametrize("name", XML)
def test_a_bom_and_crlf_change_nothing_and_a_cut_is_named(machines, name, tmp_path):
    original, copy = machines[name].read_bytes(), tmp_path / "copy.xml"
    copy.write_bytes(b"\xef\xbb\xbf" + original.replace(b"\n", b"\r\n"))
    assert topology.read(copy).to_json() == topology.read(machines[name]).to_json()
    copy.write_bytes(original[: len(original) // 2])
    assert "truncated" in refusal("topo", "--from", copy)


def test_the_picture_has_each_rank_on_its_cores_and_gpu(machines, tmp_path):
    run(UCC_RS, "topo", "--from", machines["eas-tioga"], "--plan", 8, "--svg", tmp_path / "a.svg")
    titles = {each.text for each in ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}title")}
    assert {"CPUs 41,105: rank 7", "GPU 7: 0000:de:00.0 (AMD), rank 7"} <= titles
    assert "NIC 4: 0000:dd:00.0 (hsi3), ranks 6-7" in titles


def test_names_in_a_file_stay_text_in_the_picture(machines, tmp_path):
    edited = Path(tmp_path, "edited.xml")
    edited.write_text(machines["eas-tioga"].read_text().replace('"hsi3"', '"&lt;b&gt;&amp;"'))
    picture = ElementTree.fromstring(topology.read(edited).to_svg())
    assert "NIC 4: 0000:dd:00.0 (<b>&)" in picture.itertext()


def test_a_plan_that_the_cpuset_spoils_says_so(machines):
    plan = ["--from", machines["eas-tioga"], "--plan", 8]
    crowded, far = topo_json(*plan, "--cpus", "1-7")["warnings"]
    assert "7 cores for 8 ranks" in crowded and "ranks 0-3,6-7" in far
    printed = run(UCC_RS, "topo", *plan, "--cpus", "1-7").stderr.splitlines()
    assert printed == [f"ucc-rs topo: warning: {warning}" for warning in (crowded, far)]
    assert not any("plan" in warning for warning in topo_json(*plan)["warnings"])
