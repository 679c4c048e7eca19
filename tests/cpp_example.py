"""The first program of docs/cpp.md, built with find_package as a user would."""

import os
import re
import subprocess

from daemon import ROOT


def run_cpp_example(prefix, folder, daemon):
    manual = (ROOT / "docs" / "cpp.md").read_text()
    folder.mkdir()
    for name, language in (("CMakeLists.txt", "cmake"), ("main.cc", "cpp")):
        (folder / name).write_text(re.search(rf"```{language}\n(.*?)```", manual, re.S)[1])
    for arguments in (
        ["-B", "build", "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", "build"],
    ):
        subprocess.run(["cmake", *arguments], cwd=folder, check=True, timeout=600)

    env = os.environ | {"KVLOFT_ADDRESS": daemon.address}
    output = subprocess.check_output([folder / "build/my_engine"], env=env, text=True, timeout=60)
    assert output == "2 held, 2 loaded, equal\n"
