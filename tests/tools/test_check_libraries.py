"""The check that keeps the packages from needing a newer machine than they claim."""

import subprocess

import pytest
from daemon import ROOT


def check(prefix, host_version, bundle=True):
    """Of a program whose bundled library needs that version of a stand-in for libm."""

    def link(output, code, *options):
        command = ["gcc", "-xc", "-", "-xnone", "-shared", "-nostdlib", "-o", output, *options]
        subprocess.run(command, input=code, text=True, cwd=prefix, check=True)

    for folder in ("bin", "libexec/kvloft"):
        (prefix / folder).mkdir(parents=True)
    (prefix / "versions").write_text(host_version + " { global: *; };")
    link("libm.so.6", "void host() {}", "-Wl,--version-script=versions,-soname=libm.so.6")
    ours = "libexec/kvloft/libours.so.1" if bundle else "libours.so.1"
    link(ours, "void host(); void ours() { host(); }", "-Wl,-soname=libours.so.1", "libm.so.6")
    link("bin/program", "void ours(); void run() { ours(); }", ours)
    result = subprocess.run(
        [ROOT / "packaging/check_libraries.sh", prefix], capture_output=True, text=True
    )
    return result.returncode, result.stderr


@pytest.mark.parametrize("version", ["GLIBC_2.4", "GLIBC_2.35", "GLIBCXX_3.4.30"])
def test_what_ubuntu_22_04_has_passes(tmp_path, version):
    assert check(tmp_path, version) == (0, "")


@pytest.mark.parametrize("version", ["GLIBC_2.36", "GLIBC_ABI_DT_RELR", "GLIBCXX_3.4.31"])
def test_a_newer_symbol_fails(tmp_path, version):
    message = (
        f"libexec/kvloft/libours.so.1 needs {version} of libm.so.6, which Ubuntu 22.04 lacks\n"
    )
    assert check(tmp_path, version) == (1, message)


def test_a_library_that_is_left_out_fails(tmp_path):
    message = "bin/program needs libours.so.1, which is not bundled\n"
    assert check(tmp_path, "GLIBC_2.4", bundle=False) == (1, message)
