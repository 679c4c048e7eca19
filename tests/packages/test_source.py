"""Installing from a git URL. That is the last commit, without what has changed since."""

import sys

from daemon import ROOT
from installed import InstalledDaemon, run_main_job
from roots import call

from cpp_example import run_cpp_example


def test_a_clone_installs_the_daemon_and_both_clients(tmp_path):
    clone, prefix, venv = (tmp_path / name for name in ("clone", "prefix", "venv"))
    call("git", "clone", f"file://{ROOT}", clone)
    call(clone / "dev", "build")
    call("cmake", "--install", clone / "build", "--prefix", prefix)
    call("rm", "-rf", clone)
    call(sys.executable, "-m", "venv", venv)
    call(venv / "bin/pip", "install", f"git+file://{ROOT}#subdirectory=client/python")

    with InstalledDaemon(lambda _: [prefix / "bin/kvloft"]) as daemon:
        run_main_job(daemon, [venv / "bin/python", "-I"])
        run_cpp_example(prefix, tmp_path / "example", daemon)
