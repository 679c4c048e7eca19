"""How a caller becomes a tenant: by its user, its token or its certificate."""

import contextlib
import json
import os
import shutil
import stat
import subprocess

import grpc
import oracle
import pytest
import wire
from daemon import BIN_DIR, free_port, http_get, wait_until
from oracle import KIB, chain

import kvloft
import peers
from kvloft.v1 import kvloft_pb2 as pb
from tenants import OWN_USER_AS_ADMIN, Authority, token_file, token_of

UNAUTHENTICATED = grpc.StatusCode.UNAUTHENTICATED
LOOPBACK = "IP:127.0.0.1"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


@contextlib.contextmanager
def as_user(uid, *groups):
    """The whole process, as the kernel reports it to whatever it connects to."""
    before = os.getgroups(), os.getegid()
    os.setgroups(groups)
    os.setegid(uid)
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(before[1])
        os.setgroups(before[0])


def tenant_of(address, **credentials):
    """Makes a round trip, and returns as which tenant."""
    with kvloft.connect(address, timeout=20, **credentials) as client:
        name = os.urandom(8).hex()
        cache, keys = client.open(name, 4 * KIB), chain(name, 2)
        store, load = (oracle.store, oracle.load) if "unix" in address else (oracle.put, oracle.get)
        assert store(cache, keys) == load(cache, keys) == 2
        (tenant,) = (
            each["tenant"] for each in client.status()["namespaces"] if each["name"] == name
        )
        return tenant


def accepted(address, **credentials):
    with contextlib.suppress(kvloft.Unavailable, kvloft.PermissionDenied):
        return tenant_of(address, **credentials)


def run(*arguments, **variables):
    command = [BIN_DIR / "kvloft", *map(str, arguments)]
    env = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=env, check=False)


def logged(daemon, text, times=1):
    wait_until(lambda: daemon.log().count(text) >= times, f"'{text}' in the log")


def test_without_tenants_every_caller_is_the_default_one(start_daemon, tmp_path):
    daemon = start_daemon(tcp=True)
    assert tenant_of(daemon.address) == tenant_of(daemon.tcp_address) == "default"
    assert tenant_of(daemon.address, token_file=token_file(tmp_path, "any")) == "default"


@needs_root
def test_the_mode_and_the_group_of_the_sockets_decide_who_connects(start_daemon):
    daemon = start_daemon("--socket-group", "5000")
    daemon.folder.chmod(0o755)
    with as_user(4001, 5000):
        assert tenant_of(daemon.address) == "default"
    with as_user(4001), pytest.raises(kvloft.PermissionDenied, match="may not use"):
        tenant_of(daemon.address)
    daemon.flags += ["--socket-mode", "600"]
    daemon.restart()
    for path in (daemon.socket_path, f"{daemon.socket_path}.fd"):
        assert (stat.S_IMODE(os.stat(path).st_mode), os.stat(path).st_gid) == (0o600, 5000)


@needs_root
def test_a_user_or_one_of_its_groups_names_the_tenant(start_daemon):
    tenants = ["--tenant", "name=a,user=4001", "--tenant", "name=b,user=4002,group=5000"]
    daemon = start_daemon("--socket-mode", "666", *tenants)
    daemon.folder.chmod(0o755)
    assert tenant_of(daemon.address) == "default"
    # One after another, so that the daemon's descriptors go from user to user.
    for uid, groups, tenant in [(4001, [5000], "a"), (4002, [], "b"), (4003, [7, 5000], "b")] * 2:
        with as_user(uid, *groups):
            assert tenant_of(daemon.address) == tenant
    with as_user(4003), pytest.raises(kvloft.PermissionDenied, match="user 4003 is no tenant's"):
        tenant_of(daemon.address)

    with contextlib.ExitStack() as stack:
        with as_user(4001):
            owner = stack.enter_context(wire.Session(daemon.address))
        for uid, code in [(4001, 0), (4002, 5), (4003, 16)]:  # OK, NOT_FOUND, UNAUTHENTICATED
            with as_user(uid):
                assert owner.register(owner.registration(), [owner.shared.fd]).code == code
        # A connection stays its user's, whoever uses it.
        assert json.loads(owner.call("Status", pb.StatusRequest()).json)["only_tenant"] == "a"


@pytest.mark.parametrize("default_keys", [None, "quota=50%", "admin=true,peer=true,group=5000"])
def test_with_tenants_the_daemons_own_user_has_no_rights(start_daemon, tmp_path, default_keys):
    token = token_file(tmp_path, "a")
    flags = ["--tenant", f"name=default,{default_keys}"] if default_keys else []
    daemon = start_daemon(*flags, "--tenant", f"name=a,token-file={token}")
    assert tenant_of(daemon.address, token_file=token) == "a"
    status = daemon.status()
    assert (status["only_tenant"], status["namespaces"]) == ("default", [])
    for scope in (["--all"], ["--tenant", "a"]):
        refused = daemon.run("purge", *scope)
        assert (refused.returncode != 0, "admin=true" in refused.stderr) == (True, True)
    denied = wire.refused(grpc.StatusCode.PERMISSION_DENIED, "no peer")
    with peers.Caller(daemon.address, None) as caller, denied:
        caller.call("Find")
    checks = {
        each["check"] for each in json.loads(daemon.run("doctor", "--json").stdout)["findings"]
    }
    assert ("not_admin" in checks, "no_engine" in checks) == (True, False)
    # A service manager needs no token for this.
    assert daemon.run("drain").returncode == 0


def test_a_user_that_is_named_as_an_admin_is_one(start_daemon):
    daemon = start_daemon("--tenant", f"name=ops,user={os.geteuid()},admin=true")
    assert "only_tenant" not in daemon.status()
    assert daemon.run("purge", "--all").returncode == 0


def test_every_call_needs_a_token_and_no_output_shows_one(start_daemon, tmp_path):
    good, bad = token_file(tmp_path, "a"), token_file(tmp_path, "bad")
    daemon = start_daemon("--tenant", f"name=a,token-file={good}", tcp=True)
    for address in (daemon.address, daemon.tcp_address):
        assert tenant_of(address, token_file=good) == "a"
        with pytest.raises(kvloft.PermissionDenied, match="token is no tenant's"):
            tenant_of(address, token_file=bad)

    almost = token_of(good)[:-1]
    for token in ("", token_of(bad), almost, token_of(good) + "0"):
        with wire.Wire(daemon.tcp_address, token=token) as raw:
            for service in pb.DESCRIPTOR.services_by_name.values():
                for method in service.methods:
                    request = getattr(pb, method.input_type.name)()
                    with wire.refused(UNAUTHENTICATED, "token"):
                        sent = iter([request]) if method.client_streaming else request
                        next(raw.call(method.name, sent))
    with wire.Wire(daemon.address, token=almost) as raw:
        assert wire.CODES[raw.open_fence(bytes(16))[0].code] == UNAUTHENTICATED

    check = run(*daemon.command()[1:], "--check")
    assert f"token-file: {good}" in check.stdout
    metrics = http_get(f"http://{daemon.metrics_address}/metrics")
    outputs = check.stdout + check.stderr + daemon.log() + json.dumps(daemon.status()) + metrics
    assert almost not in outputs
    assert token_of(bad) not in outputs


def test_with_tenants_health_is_open_and_reflection_is_not(start_daemon, tmp_path):
    daemon = start_daemon("--tenant", f"name=a,token-file={token_file(tmp_path, 'a')}", tcp=True)
    with wire.Wire(daemon.tcp_address) as raw:
        check = raw.channel.unary_unary("/grpc.health.v1.Health/Check")
        assert check(b"", timeout=wire.TIMEOUT_S) == b"\x08\x01"  # SERVING
        reflect = raw.channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        with wire.refused(UNAUTHENTICATED, "token"):
            next(reflect(iter([b""]), timeout=wire.TIMEOUT_S))


def test_tokens_change_without_a_restart_and_half_a_file_changes_nothing(start_daemon, tmp_path):
    old, new, other = (token_file(tmp_path, name) for name in ("old", "new", "other"))
    served, own = (shutil.copy(old, tmp_path / name) for name in ("served", "own"))
    tenants = ["--tenant", f"name=a,token-file={served}", "--tenant", f"name=b,token-file={other}"]
    daemon = start_daemon(*tenants, tcp=True)
    with kvloft.connect(daemon.tcp_address, timeout=20, token_file=own) as client:
        cache, watch = client.open("model", 4 * KIB), client.watch()
        for half, problem in [(token_of(new)[:20], "cut short"), (token_of(new)[:9], "no token")]:
            served.write_text(half)
            logged(daemon, problem)
            assert tenant_of(daemon.tcp_address, token_file=old) == "a"
            with (
                wire.Wire(daemon.tcp_address, token=half) as raw,
                wire.refused(UNAUTHENTICATED, ""),
            ):
                raw.open()

        served.write_text(f"# No line end, as in a Kubernetes secret.\n{token_of(new)}")
        wait_until(lambda: accepted(daemon.tcp_address, token_file=new), "the new token to work")
        with pytest.raises(kvloft.PermissionDenied):
            cache.get(chain("prompt", 1))
        with pytest.raises(kvloft.PermissionDenied):
            wait_until(lambda: watch.read(1) is None, "the watch to end")

        def put_works():
            with contextlib.suppress(kvloft.PermissionDenied):
                return oracle.put(cache, chain("prompt", 1)) == 1

        shutil.copy(new, own)
        wait_until(put_works, "the client to send the new token")

    served.write_text(other.read_text())
    logged(daemon, "has the same token")
    assert not accepted(daemon.tcp_address, token_file=other)
    assert token_of(new)[:9] not in daemon.log()


def test_tls_with_a_token_serves_both_clients_and_no_plaintext(start_daemon, tmp_path, monkeypatch):
    authority, token = Authority(tmp_path), token_file(tmp_path, "a")
    cert, key = authority.issue("daemon", f"{LOOPBACK},DNS:cache.example")
    flags = ["--tls-cert", str(cert), "--tls-key", str(key)]
    daemon = start_daemon(*flags, "--tenant", f"name=a,token-file={token}", tcp=True)
    address, right = daemon.tcp_address, {"tls_ca": authority.cert, "token_file": token}
    assert tenant_of(address, **right) == "a"
    assert tenant_of(address, **right, tls_server_name="cache.example") == "a"
    stranger = Authority(tmp_path, "stranger").cert
    for wrong in ({"tls_ca": ""}, {"tls_ca": stranger}, {"tls_server_name": "other.example"}):
        with pytest.raises(kvloft.Unavailable, match="TLS"):
            tenant_of(address, **right | wrong)

    status = ["status", "--json", "--address", address, "--token-file", token]
    assert json.loads(run(*status, KVLOFT_TLS_CA=authority.cert).stdout)["only_tenant"] == "a"
    for wrong in (
        [],
        ["--tls-ca", stranger],
        ["--tls-ca", authority.cert, "--tls-server-name", "x"],
    ):
        result = run(*status, *wrong)
        assert (result.returncode, "TLS" in result.stderr) == (1, True), result.stderr
    result = run(*status, "--tls-ca", tmp_path / "missing")
    assert (result.returncode, "cannot read" in result.stderr) == (2, True), result.stderr

    monkeypatch.setenv("KVLOFT_TLS_CA", str(authority.cert))
    monkeypatch.setenv("KVLOFT_TOKEN_FILE", str(token))
    assert tenant_of(address) == tenant_of(daemon.address) == "a"


def test_the_cpp_client_registers_memory_as_the_tenant_of_its_token(start_daemon, tmp_path):
    token, trace = token_file(tmp_path, "a"), tmp_path / "trace.jsonl"
    daemon = start_daemon(*OWN_USER_AS_ADMIN, "--tenant", f"name=a,token-file={token}")
    request = {"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}
    trace.write_text(f"{json.dumps(request)}\n" * 2)
    command = [
        BIN_DIR / "kvloft-bench",
        "replay",
        "--json",
        "--trace",
        trace,
        "--token-file",
        token,
    ]
    command += ["--address", daemon.address, "--chunk-bytes", "4096"]
    result = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, timeout=60, check=True).stdout
    )
    assert (result["hit_rate"] > 0, result["wrong_chunks"]) == (True, 0)
    assert [space["tenant"] for space in daemon.status()["namespaces"]] == ["a"]


def test_a_name_in_a_verified_certificate_is_the_tenant(start_daemon, tmp_path):
    authority, token = Authority(tmp_path), token_file(tmp_path, "c")
    cert, key = authority.issue("daemon", LOOPBACK)
    flags = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.cert]
    flags += ["--tenant", "name=a,certificate=alpha", "--tenant", f"name=c,token-file={token}"]
    flags += ["--tenant", "name=b,certificate=spiffe://example/beta"]
    daemon = start_daemon(*map(str, flags), tcp=True)

    def tenant(pair, **more):
        own = {"tls_cert": pair[0], "tls_key": pair[1]}
        return tenant_of(daemon.tcp_address, tls_ca=authority.cert, **own, **more)

    alpha, unknown = authority.issue("alpha"), authority.issue("gamma")
    assert tenant(alpha) == "a"
    assert tenant(authority.issue("beta", "DNS:x.example,URI:spiffe://example/beta")) == "b"
    assert tenant(unknown, token_file=token) == "c"
    with pytest.raises(kvloft.PermissionDenied, match="certificate for gamma"):
        tenant(unknown)
    for unverified in (Authority(tmp_path, "stranger").issue("alpha"), ("", "")):
        with pytest.raises(kvloft.Unavailable):
            tenant(unverified, token_file=token)
    own = ["--tls-ca", authority.cert, "--tls-cert", alpha[0], "--tls-key", alpha[1]]
    result = run("status", "--json", "--address", daemon.tcp_address, *own)
    assert json.loads(result.stdout)["only_tenant"] == "a"


def test_certificates_change_without_a_restart_once_all_files_are_whole(start_daemon, tmp_path):
    def files_of(authority):
        own = dict(zip(("tls_cert", "tls_key"), authority.issue("client"), strict=True))
        served = [*authority.issue("daemon", LOOPBACK), authority.cert]
        return [path.read_text() for path in served], own | {"tls_ca": authority.cert}

    (old_texts, old), (texts, new) = (files_of(Authority(tmp_path, each)) for each in ("1", "2"))
    flags, paths = [], [tmp_path / name for name in ("tls-cert", "tls-key", "tls-client-ca")]
    for path, text in zip(paths, old_texts, strict=True):
        path.write_text(text)
        flags += [f"--{path.name}", str(path)]
    daemon = start_daemon(*flags, tcp=True)
    with kvloft.connect(daemon.tcp_address, timeout=20, **old) as connected:
        for path, text, problem in [
            (paths[0], old_texts[0] + texts[2][:200], f"{paths[0]} is not whole"),
            (paths[0], texts[0], "is not the key"),
            (paths[2], texts[2][:-10], None),
            (paths[1], texts[1], f"{paths[2]} is not whole"),
        ]:
            path.write_text(text)
            if problem:
                logged(daemon, problem)
                assert tenant_of(daemon.tcp_address, **old) == "default"
        paths[2].write_text(texts[2])
        logged(daemon, "certificates reloaded")
        assert tenant_of(daemon.tcp_address, **new) == "default"
        assert not accepted(daemon.tcp_address, **old | {"tls_ca": new["tls_ca"]})
        assert connected.status()["attachments"] >= 1


def test_listening_beyond_loopback_needs_tls_and_authentication_or_a_flag(tmp_path):
    cert, key = Authority(tmp_path).issue("daemon")
    tls = ["--tls-cert", cert, "--tls-key", key]
    tenant = ["--tenant", f"name=a,token-file={token_file(tmp_path, 'a')}"]
    for flags, lacks in [
        ([], "TLS"),
        (tenant, "TLS"),
        (tls, "authentication"),
        (["--allow-insecure=false"], "TLS"),
        (["--allow-insecure"], None),
        ([*tls, *tenant], None),
        ([*tls, "--tls-client-ca", cert], None),
    ]:
        result = run("serve", "--check", "--listen", "0.0.0.0:7464", *flags)
        assert result.returncode == (2 if lacks else 0), (flags, result.stderr)
        assert not lacks or (
            f"without {lacks}" in result.stderr and "--allow-insec" in result.stderr
        )


def test_without_tenants_the_network_gets_no_admin_right(start_daemon):
    # A spelling of loopback that the daemon takes for a host name.
    port = free_port()
    daemon = start_daemon("--listen", f"127.1:{port}", "--allow-insecure")
    assert "has no authentication" in daemon.log()
    with kvloft.connect(f"127.0.0.1:{port}", timeout=20) as client:
        assert client.status()["only_tenant"] == "default"
    assert "only_tenant" not in daemon.status()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tenant user=1", "tenant 1: name is missing"),
        ("--tenant name=a", "no caller can be it"),
        ("--tenant name=a/b,user=1", "cannot name a tenant"),
        ("--tenant name=a,usr=1", "did you mean"),
        ("--tenant name=a,user=no-such-user", "has no user"),
        ("--tenant name=a,user=1 --tenant name=a,user=2", "name: tenant 1 has 'a' too"),
        ("--tenant name=a,user=root --tenant name=b,user=0", "user: tenant 1 has '0' too"),
        ("--tenant name=a,certificate=x", "add tls-client-ca"),
        ("--tenant name=a,token-file=missing", "cannot read"),
        ("--tenant name=a,token-file=empty", "is empty"),
        ("--tenant name=a,token-file=short", "line 1 is no token"),
        ("--tenant name=a,token-file=good --tenant name=b,token-file=./good", "same token"),
        ("--socket-mode 960", "is not a mode"),
        ("--tls-cert good", "belong together"),
        ("--tls-client-ca good", "needs TLS"),
        ("--tls-cert good --tls-key good", "is not whole certificates"),
    ],
)
def test_a_setting_that_cannot_work_is_named(tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    for name, text in {"empty": "", "short": "secret\n", "good": "secret" * 4}.items():
        (tmp_path / name).write_text(text)
    result = run("serve", "--check", *flags.split())
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert "secret" not in result.stderr


def test_the_printed_settings_give_the_same_again(tmp_path):
    cert, key = Authority(tmp_path).issue("daemon")
    flags = ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert, "--allow-insecure"]
    flags += ["--socket-mode", "0666", "--socket-group", "7"]
    flags += ["--tenant", "name=a,user=1,user=2,group=3,certificate=x,admin=true,peer=true"]
    printed = run("serve", "--check", *flags).stdout
    for line in ("socket-mode: 666", "socket-group: 7", "insecure: true", "group: 3", "peer: true"):
        assert line in printed
    (tmp_path / "again.yaml").write_text(printed)
    assert run("serve", "--check", "--config", tmp_path / "again.yaml").stdout == printed
