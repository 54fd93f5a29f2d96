"""An emulated machine with Linux's real verbs stack, on two Soft-RoCE devices.

    machine.py install FOLDER           unpacks QEMU and a kernel from Debian's packages
    machine.py run FOLDER COMMAND...    runs a command there as root, and exits with its status

Neither needs root or KVM, and nothing is installed on the host. The machine has no way to any
network outside it. It sees the host's files read-only, and can write to /run.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

PACKAGES = "qemu-system-x86 qemu-system-common qemu-system-data seabios busybox-static iproute2"
MODULES = "virtio_pci 9pnet_virtio 9p veth crc32_generic ib_uverbs rdma_rxe"
INHERITED = ("UCC_", "UCX_")
# With the same addresses in every process, QEMU translates a library's code only once.
KERNEL_OPTIONS = "console=ttyS0 loglevel=1 panic=-1 norandmaps mitigations=off cryptomgr.notests"
STATUS = "the command's status is "
# Only a machine that hangs takes this many seconds.
LIMIT = 3600


def download(folder):
    """Fetches the packages, and those of their dependencies that the host lacks."""
    if shutil.which("apt-get") is None or os.uname().machine != "x86_64":
        sys.exit("The RDMA machine is made of Debian's packages. Use Debian on x86-64.")
    for name in ("lists", "archives"):
        (folder / name / "partial").mkdir(parents=True)
    private = [
        f"--option=Dir::State::Lists={folder}/lists",
        f"--option=Dir::Cache={folder}",
        "--option=Debug::NoLocking=true",
        "--option=APT::Sandbox::User=root",
        "-qq",
    ]

    def apt(program, *words):
        command = [program, *private, *words]
        return subprocess.check_output(command, cwd=folder / "archives", text=True)

    apt("apt-get", "update")
    fetch_only = ["--download-only", "--reinstall", "--no-install-recommends"]
    apt("apt-get", "install", *fetch_only, *PACKAGES.split())
    kernel = re.search(r"Depends: (\S+)", apt("apt-cache", "depends", "linux-image-amd64"))[1]
    apt("apt-get", "download", kernel)
    return (folder / "archives").glob("*.deb")


def load_order(root):
    """The code of each of MODULES, after that of the modules that it depends on."""
    files = {path.name.split(".")[0].replace("-", "_"): path for path in root.rglob("*.ko*")}
    loaded = {}

    def load(name):
        name = name.replace("-", "_")
        # A module with no file is built into the kernel.
        if name in files and name not in loaded:
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            for other in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                load(other)
            loaded[name] = code

    for name in MODULES.split():
        load(name)
    return loaded.values()


def unpack_kernel(image):
    """The emulated processor would take seconds over this."""
    start = image.find(b"\xfd7zXZ\0\0")
    return lzma.LZMADecompressor().decompress(image[start:]) if start >= 0 else image


def install(folder):
    shutil.rmtree(folder, ignore_errors=True)
    root = folder / "root"
    root.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        for package in download(Path(scratch)):
            subprocess.run(["dpkg-deb", "--extract", package, root], check=True)
    (folder / "modules").mkdir()
    for number, code in enumerate(load_order(root)):
        (folder / "modules" / f"{number:02}.ko").write_bytes(code)
    (folder / "kernel").write_bytes(unpack_kernel(next(root.glob("boot/vmlinuz-*")).read_bytes()))
    for modules in list(root.glob("**/lib/modules")):
        shutil.rmtree(modules)


def make_initrd(folder, command, scratch):
    """`init`, with what it needs to reach the host's files, and the command as a script."""
    files = scratch / "files"
    shutil.copytree(folder / "modules", files / "modules")
    shutil.copy(next(folder.glob("root/**/bin/busybox")), files)
    shutil.copy(Path(__file__).with_name("init"), files)
    variables = [
        f"{name}={text}" for name, text in os.environ.items() if name.startswith(INHERITED)
    ]
    line = shlex.join(["env", "--chdir", str(Path.cwd()), *variables, *command])
    (files / "command").write_text(line)
    (files / "unpacked").write_text(str(folder / "root"))
    names = "\n".join(str(path.relative_to(files)) for path in sorted(files.rglob("*")))
    pack = [files / "busybox", "cpio", "-o", "-H", "newc", "-F", scratch / "initrd"]
    subprocess.run(pack, input=names, text=True, cwd=files, check=True, capture_output=True)
    return scratch / "initrd"


def start(folder, initrd):
    root = folder / "root"
    libraries = [root / "usr/lib/x86_64-linux-gnu", root / "lib/x86_64-linux-gnu"]
    options = [
        ("-L", root / "usr/share/qemu"),
        ("-L", root / "usr/share/seabios"),
        ("-accel", "tcg"),
        # The machine's clock counts instructions, 4 ns each, so a busy host delays no deadline.
        ("-icount", "shift=2"),
        ("-cpu", "Nehalem"),
        ("-m", "4G"),
        ("-kernel", folder / "kernel"),
        ("-initrd", initrd),
        ("-append", KERNEL_OPTIONS),
        ("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        ("-serial", "stdio"),
        ("-display", "none"),
        ("-nodefaults", "-no-reboot"),
    ]
    return subprocess.Popen(
        [root / "usr/bin/qemu-system-x86_64", *(word for pair in options for word in pair)],
        env={
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
            "QEMU_MODULE_DIR": libraries[0] / "qemu",
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        errors="replace",
    )


def run(folder, command):
    status = "The RDMA machine stopped before its command had ended."
    with tempfile.TemporaryDirectory() as scratch:
        machine = start(folder, make_initrd(folder, command, Path(scratch)))
        timer = threading.Timer(LIMIT, machine.kill)
        timer.start()
        try:
            for line in machine.stdout:
                if line.startswith(STATUS):
                    status = int(line.removeprefix(STATUS))
                else:
                    print(line, end="", flush=True)
        finally:
            timer.cancel()
            machine.kill()
            machine.wait()
    sys.exit(status)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["install", folder]:
            install(Path(folder).resolve())
        case ["run", folder, *command] if command:
            run(Path(folder).resolve(), command)
        case _:
            sys.exit(__doc__)
