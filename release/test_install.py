"""What `make wheel` builds installs and runs, outside the checkout and in new environments."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
UV = ROOT / ".venv" / "bin" / "uv"
NEWEST, OLDEST = ROOT / ".venv", ROOT / ".venv-torch211"
COMPILING = "compiling the shim"

pytestmark = pytest.mark.timeout(1200)


def built(pattern):
    [path] = (ROOT / "dist").glob(pattern)
    return path


def torch_of(prefix):
    code = "from importlib.metadata import version; print(version('torch'))"
    return subprocess.check_output([prefix / "bin" / "python", "-c", code], text=True).strip()


class User:
    """A home folder with a space in its name, and a new environment that has PyTorch."""

    def __init__(self, folder, python, torch):
        self.home = folder / "my home"
        self.prefix = self.home / "env"
        subprocess.run([python / "bin" / "python", "-m", "venv", self.prefix], check=True)
        self.take_torch(torch)

    def take_torch(self, like):
        # uv links what it has cached, where pip would unpack gigabytes.
        wanted = f"torch=={torch_of(like)}"
        subprocess.run([UV, "pip", "install", "-q", "--python", self.prefix, wanted], check=True)

    def install(self, source):
        before = torch_of(self.prefix)
        pip = [self.prefix / "bin" / "python", "-m", "pip", "install", "--no-cache-dir", source]
        subprocess.run(pip, cwd=self.home, check=True)
        assert torch_of(self.prefix) == before

    def run(self, word, *, wrapper=(), status=0, **variables):
        variables = {"HOME": str(self.home), "PATH": os.defpath, **variables}
        command = [*wrapper, self.prefix / "bin" / "ucc-rs", word]
        result = subprocess.run(
            command, cwd=self.home, env=variables, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def read_only(self):
        """A wrapper for `run`, under which not even root can write to the home folder."""
        script = 'mount --bind "$HOME" "$HOME" && mount -o remount,bind,ro "$HOME" && exec "$@"'
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]


@pytest.fixture
def new_user(tmp_path):
    yield lambda python=NEWEST, torch=NEWEST: User(tmp_path, python, torch)
    shutil.rmtree(tmp_path)


def test_the_wheel_is_abi3_and_manylinux_and_has_its_types():
    names = zipfile.ZipFile(built("*-abi3-manylinux_*.whl")).namelist()
    assert {"ucc_rs/py.typed", "ucc_rs/_native.pyi", "ucc_rs/_shim.pyi"} <= set(names)


def test_the_wheel_has_a_shim_for_each_pytorch_on_each_python():
    names = zipfile.ZipFile(built("*.whl")).namelist()
    assert len([name for name in names if name.startswith("ucc_rs/_shims/v")]) == 4


@pytest.mark.parametrize("like", [NEWEST, OLDEST], ids=["newest", "oldest"])
def test_the_wheel_needs_no_compiler_nor_a_home_to_write_to(new_user, like):
    user = new_user(like, like)
    user.install(built("*.whl"))
    assert "gloo / ucc_rs" in user.run("demo", wrapper=user.read_only(), CXX="false")


@pytest.mark.parametrize(
    ("first", "second"), [(NEWEST, OLDEST), (OLDEST, NEWEST)], ids=["down", "up"]
)
def test_a_change_of_pytorch_compiles_nothing(new_user, first, second):
    user = new_user(first, first)
    user.install(built("*.whl"))
    user.take_torch(second)
    assert "_shims" in user.run("build", CXX="false")


def test_a_wheel_whose_shim_does_not_load_builds_one_or_names_the_cure(new_user):
    user = new_user()
    user.install(built("*.whl"))
    for shim in user.prefix.glob("lib/*/site-packages/ucc_rs/_shims/*"):
        shim.write_bytes(b"")
    assert "UCC_RS_CACHE_DIR" in user.run("build", wrapper=user.read_only(), status=1)
    assert "CXX" in user.run("build", CXX="none", status=1)
    assert COMPILING in user.run("build")


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_the_demo_runs_after_a_build_from(new_user, source):
    user = new_user()
    user.install(built("*.tar.gz") if source == "sdist" else f"git+{ROOT.absolute().as_uri()}")
    output = user.run("demo")
    assert COMPILING in output and "gloo / ucc_rs" in output


def with_conda_forges_torch(folder, torch):
    prefix = folder / "conda"
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, "--override-channels"]
    packages = ["python=3.12", torch, "pip", "numpy", "tqdm", "cmake", "ninja"]
    subprocess.run([*create, "--channel", "conda-forge", *packages], check=True)
    python = prefix / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--no-deps", built("*.whl")], check=True)
    variables = {"HOME": str(folder), "PATH": f"{prefix / 'bin'}:{os.defpath}"}
    return lambda *words: subprocess.run(
        [python, *words], cwd=folder, env=variables, capture_output=True, text=True
    )


def test_the_demo_runs_on_conda_forges_cpu_build(tmp_path):
    result = with_conda_forges_torch(tmp_path, "pytorch-cpu")("-m", "ucc_rs", "demo")
    assert result.returncode == 0, result.stderr


def test_an_old_pytorch_is_named_and_its_other_backends_work(tmp_path):
    python = with_conda_forges_torch(tmp_path, "pytorch-cpu=2.5")
    assert "needs PyTorch 2.11" in python("-m", "ucc_rs", "demo").stderr
    join = "import ucc_rs, torch.distributed as d; d.init_process_group"
    alone = "store=d.HashStore(), rank=0, world_size=1"
    assert "needs PyTorch 2.11" in python("-c", f"{join}('ucc_rs', {alone})").stderr
    assert python("-c", f"{join}('gloo', {alone})").returncode == 0
