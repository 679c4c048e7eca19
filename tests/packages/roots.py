"""Root file systems that hold nothing of this machine's, and commands inside them."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from daemon import ROOT

HERE = Path(__file__).parent
DIST = ROOT / "build" / "dist"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvloft" / "roots"
NOBODY = 65534


def call(*command, **options):
    """Returns the standard output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=3600, **options)
    assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}{result.stderr[-4000:]}"
    return result.stdout


def package(pattern):
    (found,) = DIST.glob(pattern)
    return found


class Root:
    def __init__(self, path):
        self.path = Path(path)

    def prefix(self, folder, uid=0, gid=None, writable=("/",)):
        """What goes before a command, for it to run here and see `folder` of this machine."""
        user = f"{uid}:{uid if gid is None else gid}"
        return [HERE / "enter.sh", self.path, user, folder, " ".join(writable)]

    def call(self, *command, uid=0):
        with tempfile.TemporaryDirectory() as home:
            os.chown(home, uid, uid)
            return call(*self.prefix(home, uid), *command)

    def add(self, source, folder="/opt"):
        """Copies a file in, and returns its path from the inside."""
        (self.path / folder[1:]).mkdir(parents=True, exist_ok=True)
        shutil.copy(source, self.path / folder[1:])
        return f"{folder}/{source.name}"

    def copy_to(self, path):
        call("cp", "-a", "--reflink=auto", self.path, path)
        return Root(path)


def cached(name, make):
    """`make` fills the path that it is given, once for all later runs."""
    if not (CACHE / name).exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            make(Path(scratch) / name)
            (Path(scratch) / name).rename(CACHE / name)
    return Root(CACHE / name)


def minimal_debian():
    """Debian 12's required packages and apt. It has neither Python nor certificates."""

    def make(path):
        call("unshare", "--mount", "debootstrap", "--variant=minbase", "bookworm", path)
        Root(path).call("apt-get", "clean")

    return cached("debian-12", make)


def debian_with_systemd_and_python():
    def make(path):
        root = minimal_debian().copy_to(path)
        root.call("apt-get", "install", "-y", "--no-install-recommends", "systemd", "python3-venv")
        root.call("apt-get", "clean")

    return cached("debian-12-systemd-python", make)


def old_glibc():
    """Only glibc 2.34 and GCC 12's runtime, as conda-forge has them. There is not even a shell."""

    def make(path):
        conda = path.with_name("conda")
        wanted = ["sysroot_linux-64=2.34", "libstdcxx-ng=12", "libgcc-ng=12"]
        call("micromamba", "create", "-qyp", conda, "--override-channels", "-cconda-forge", *wanted)
        (path / "lib64").mkdir(parents=True)
        sysroot = conda / "x86_64-conda-linux-gnu/sysroot"
        runtime = [conda / "lib/libgcc_s.so.1", conda / "lib/libstdc++.so.6"]
        for library in [*sysroot.glob("lib64/*.so.?"), *runtime]:
            shutil.copy(library, path / "lib64")

    return cached("glibc-2.34", make)
