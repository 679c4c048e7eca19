"""Tokens and certificates, for tests of a daemon that has tenants."""

from __future__ import annotations

import os
import secrets
import subprocess
from pathlib import Path

# Flags that make the tests' own user an admin, and leave it the tenant that it has anyway.
OWN_USER_AS_ADMIN = ("--tenant", f"name=default,user={os.geteuid()},admin=true")


def token_file(folder: Path, name: str) -> Path:
    """Writes a new token to the file of this name."""
    path = folder / f"{name}.token"
    path.write_text(secrets.token_hex(16) + "\n")
    return path


def token_of(path: Path) -> str:
    return path.read_text().split()[0]


class Authority:
    """A certificate authority whose files are in `folder`."""

    def __init__(self, folder: Path, name: str = "authority") -> None:
        self._folder, self._name = folder, name
        self.cert, self._key = self._create(name, name)

    def issue(self, common_name: str, alternative_names: str = "") -> tuple[Path, Path]:
        """A certificate and its key. `alternative_names` is like "DNS:a,IP:127.0.0.1"."""
        options = ["-CA", str(self.cert), "-CAkey", str(self._key)]
        options += ["-addext", "basicConstraints=CA:FALSE"]
        if alternative_names:
            options += ["-addext", f"subjectAltName={alternative_names}"]
        return self._create(f"{self._name}-{common_name}", common_name, *options)

    def _create(self, stem: str, common_name: str, *options: str) -> tuple[Path, Path]:
        cert, key = self._folder / f"{stem}.crt", self._folder / f"{stem}.key"
        command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={common_name}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-out", str(cert), "-keyout", str(key), *options]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        return cert, key
