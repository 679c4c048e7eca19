"""The two wheels, for a user who is not root."""

import os
import sys
import zipfile

from daemon import ROOT
from installed import InstalledDaemon, daemon_in, run_main_job
from roots import DIST, NOBODY, call, debian_with_systemd_and_python, package


def test_they_alone_run_the_main_job_without_root(tmp_path):
    root = debian_with_systemd_and_python().copy_to(tmp_path / "root")
    wheels = [root.add(wheel, "/opt/wheels") for wheel in DIST.glob("*.whl")]
    needs = ["--only-binary=:all:", "--python-version=3.11", "--dest", root.path / "opt/wheels"]
    call(sys.executable, "-m", "pip", "download", *needs, package("kvloft-*.whl"))
    os.chown(root.path / "opt", NOBODY, NOBODY)

    root.call("python3", "-m", "venv", "/opt/venv", uid=NOBODY)
    pip = ["/opt/venv/bin/pip", "install", "--no-index", "--find-links=/opt/wheels"]
    root.call(*pip, *wheels, uid=NOBODY)
    with daemon_in(root, ["/opt/venv/bin/kvloft"], uid=NOBODY) as daemon:
        run_main_job(daemon, [*root.prefix(daemon.folder, NOBODY), "/opt/venv/bin/python"])


def test_the_daemon_takes_its_own_libraries_whatever_the_environment_offers(tmp_path):
    """Installed with --target, whose layout is the most unusual."""
    call(sys.executable, "-m", "pip", "install", "--target", tmp_path, package("kvloft_daemon-*"))
    (tmp_path / "other").mkdir()
    for library in (tmp_path / "libexec/kvloft").iterdir():
        (tmp_path / "other" / library.name).write_text("not a library")
    program = ["env", f"LD_LIBRARY_PATH={tmp_path}/other", tmp_path / "bin/kvloft"]
    with InstalledDaemon(lambda _: program) as daemon:
        run_main_job(daemon)


def test_the_client_has_every_file_of_the_package():
    source = ROOT / "client/python"
    files = (path for path in source.glob("kvloft/**/*") if path.is_file())
    wanted = {str(path.relative_to(source)) for path in files if path.suffix != ".pyc"}
    names = zipfile.ZipFile(package("kvloft-*.whl")).namelist()
    assert {name for name in names if name.startswith("kvloft/")} == wanted
