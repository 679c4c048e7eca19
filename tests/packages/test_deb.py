"""The .deb, in a Debian that has nothing else, and under systemd."""

from installed import daemon_in, run_main_job
from roots import HERE, call, debian_with_systemd_and_python, minimal_debian, package


def test_it_runs_the_main_job_in_a_clean_root_and_leaves_nothing(tmp_path):
    root = minimal_debian().copy_to(tmp_path / "root")
    root.call("dpkg", "--install", root.add(package("*.deb")))
    assert root.call("dpkg", "--verify", "kvloft") == ""
    root.call("kvloft", "serve", "--config", "/etc/kvloft/kvloft.yaml", "--check")

    with daemon_in(root, ["kvloft"], uid=int(root.call("id", "-u", "kvloft"))) as daemon:
        run_main_job(daemon)

    # Without the mounts, so that its scripts cannot reach this machine's /dev/shm.
    call("chroot", root.path, "dpkg", "--purge", "kvloft")
    left = call("find", *(root.path / folder for folder in ("etc", "usr")), "-name", "*kvloft*")
    assert left == ""


def test_its_service_works_under_systemd(tmp_path):
    """Boots the root, whose only job is under_systemd.sh."""
    root = debian_with_systemd_and_python().copy_to(tmp_path / "root")
    job = " ".join(
        map(root.add, (HERE / "under_systemd.sh", package("*.deb"), package("*.tar.gz")))
    )
    (root.path / "etc/systemd/system/check.service").write_text(
        "[Unit]\nSuccessAction=exit\nFailureAction=exit\n"
        f"[Service]\nType=oneshot\nTimeoutStartSec=600\nExecStart={job}\n"
        "StandardOutput=file:/opt/log\n"
    )
    nspawn = ["systemd-nspawn", "--register=no", "--keep-unit", "--private-network", "--boot"]
    try:
        call("unshare", "--mount", *nspawn, "-D", root.path, "systemd.unit=check.service")
    finally:
        print(log := (root.path / "opt/log").read_text())
    assert log.endswith("all is well\n")
