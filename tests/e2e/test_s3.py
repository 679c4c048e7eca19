"""How the s3 tier reaches a real MinIO and proves who it is. tests/shared has what it stores."""

import concurrent.futures
import datetime
import http.server
import os
import subprocess
import threading
import urllib.parse

import oracle
import pytest
from daemon import Daemon, free_port, http_get, wait_until
from oracle import KIB, chain

import kvloft
import minio as minio_server
from confined import WithThreadLimit
from minio import ACCESS_KEY, SECRET_KEY, Minio

KEYS = chain("prompt", 8)


def tier(server, bucket, **keys):
    keys = {"url": f"s3://{bucket}/a cache+/x", "endpoint": server.endpoint, "size": "64MiB"} | keys
    words = (f"{key.replace('_', '-')}={value}" for key, value in keys.items())
    return "--tier", ",".join(["type=s3", "poll=100ms", *words])


def write(daemon, name="model"):
    with kvloft.connect(daemon.address, timeout=60) as client:
        oracle.store_on_every_tier(client, client.open(name, 64 * KIB), KEYS)


def wait_for_hit(daemon, name="model"):
    with kvloft.connect(daemon.address, timeout=60) as client:
        cache = client.open(name, 64 * KIB)
        wait_until(lambda: oracle.load(cache, KEYS) == len(KEYS), "a hit from the bucket")


def round_trip(daemon):
    write(daemon)
    oracle.reboot(daemon)
    wait_for_hit(daemon)


def all_that_it_says(daemon):
    check = [*daemon.command(), "--check"]
    settings = subprocess.run(check, env=os.environ | daemon.env, capture_output=True, check=True)
    metrics = http_get(f"http://{daemon.metrics_address}/metrics")
    status = str(daemon.status()) + daemon.run("status").stdout
    return daemon.log() + status + metrics + str(settings.stdout + settings.stderr)


def refusal(flags, env):
    """What a daemon says that does not start."""
    daemon = Daemon(*flags)
    try:
        ended = subprocess.run(
            daemon.command(), env=os.environ | env, capture_output=True, text=True, timeout=60
        )
    finally:
        daemon.close()
    assert ended.returncode in (1, 2), ended.stderr
    assert "tier 1 (s3)" in ended.stderr
    return ended.stdout + ended.stderr


@pytest.fixture
def no_keys(tmp_path):
    return minio_server.without_aws_settings(tmp_path)


@pytest.mark.usefixtures("minio")
def test_tls_with_an_own_authority_in_both_kinds_of_addressing(start_daemon):
    with Minio(tls=True) as server:
        bucket = server.new_bucket()
        assert "set tls-ca" in refusal(tier(server, bucket), server.env)
        write(start_daemon(*tier(server, bucket, tls_ca=server.ca_file), env=server.env))
        by_host = tier(
            server, bucket, endpoint=f"https://s3.localhost:{server.port}", addressing="virtual"
        )
        reader = start_daemon(*by_host, env=server.env | {"AWS_CA_BUNDLE": str(server.ca_file)})
        wait_for_hit(reader)
        # The certificate is for neither this name nor the bucket's under it.
        other = tier(server, bucket, endpoint=f"https://localhost:{server.port}")
        env = server.env | {"AWS_CA_BUNDLE": str(server.ca_file)}
        assert "set tls-ca" in refusal(other, env)


def test_listings_are_read_past_their_first_page(start_daemon, minio):
    bucket = minio.new_bucket()
    write(start_daemon(*tier(minio, bucket), env=minio.env))
    folder = next(key for key in minio.sizes(bucket) if "/journal/" in key).rpartition("/")[0]
    foreign = [f"{folder}/!{number} <&\x01é" for number in range(1001)]  # They sort first.
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: minio.call("PUT", f"/{bucket}/{key}"), foreign))
    wait_for_hit(start_daemon(*tier(minio, bucket), env=minio.env))


def test_a_mistake_is_named_at_start_up_without_a_secret(minio, no_keys):
    with_password = minio.endpoint.replace("//", "//me:hunter2@")
    bucket = minio.new_bucket()
    for flags, env, words in [
        (tier(minio, "absent"), minio.env, "there is no bucket 'absent'"),
        (tier(minio, bucket), no_keys, "found no credentials"),
        (tier(minio, bucket, profile="team"), minio.env, "has the profile 'team'"),
        (tier(minio, bucket), minio.env | {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "Signature"),
        (tier(minio, bucket), minio.env | {"AWS_ACCESS_KEY_ID": "hunter2"}, "InvalidAccessKeyId"),
        (tier(minio, bucket), minio.env | {"AWS_SESSION_TOKEN": "hunter2"}, "refuses the cred"),
        (tier(minio, bucket), minio.env | {"AWS_SESSION_TOKEN": "hunter2\nx"}, "control character"),
        (tier(minio, bucket, endpoint=with_password), minio.env, "endpoint: "),
        (tier(minio, bucket, url="s3://me:hunter2@bucket"), minio.env, "url: "),
        (tier(minio, bucket, secret_key="hunter2"), minio.env, "secret-key"),
    ]:
        said = refusal(flags, env)
        assert words in said
        assert not any(secret in said for secret in ("hunter2", ACCESS_KEY, SECRET_KEY)), said


def test_a_server_that_is_only_unreachable_starts_unhealthy(start_daemon, minio):
    nowhere = f"http://127.0.0.1:{free_port()}"
    daemon = start_daemon(*tier(minio, "bucket", endpoint=nowhere), env=minio.env)
    wait_until(lambda: nowhere in daemon.tier("s3")["last_error"], "the cause")
    assert not daemon.tier("s3")["healthy"]
    assert SECRET_KEY not in all_that_it_says(daemon)


def test_temporary_keys_from_the_variables_work_and_are_never_shown(start_daemon, minio):
    keys = minio.temporary_keys()
    names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
    env = minio.env | dict(zip(names, keys, strict=True))
    daemon = start_daemon(*tier(minio, minio.new_bucket()), env=env)
    round_trip(daemon)
    said = all_that_it_says(daemon)
    assert "s3://bucket" in said
    assert not any(key in said for key in keys)


@pytest.mark.parametrize("chosen_by", ["nothing", "variable", "setting"])
def test_keys_come_from_a_profile_of_the_shared_file(
    start_daemon, minio, no_keys, tmp_path, chosen_by
):
    right, wrong = ("default", "team") if chosen_by == "nothing" else ("team", "default")
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws" / "credentials").write_text(
        f"[{wrong}]\naws_access_key_id = a\naws_secret_access_key = b\n"
        f"[{right}]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    )
    keys, env = {
        "nothing": ({}, {}),
        "variable": ({}, {"AWS_PROFILE": "team"}),
        "setting": ({"profile": "team"}, {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}),
    }[chosen_by]
    round_trip(start_daemon(*tier(minio, minio.new_bucket(), **keys), env=no_keys | env))


class Sts(http.server.ThreadingHTTPServer):
    """Trades one web identity token for the keys that `keys` returns, and notes each call."""

    ROLE = "arn:aws:iam::123456789012:role/kvloft"

    def __init__(self, keys, folder):
        super().__init__(("127.0.0.1", 0), StsHandler)
        self.keys, self.lifetime_s, self.token = keys, 3600, "first.web+token"
        self.calls, self.issued = [], []
        self.answering = threading.Event()
        self.answering.set()
        self.token_file = folder / "token"
        self.token_file.write_text(self.token + "\n")
        self.env = minio_server.without_aws_settings(folder) | {
            "AWS_WEB_IDENTITY_TOKEN_FILE": str(self.token_file),
            "AWS_ROLE_ARN": self.ROLE,
            "AWS_ENDPOINT_URL_STS": f"http://127.0.0.1:{self.server_port}",
        }

    def answer(self, form):
        self.calls.append(form.pop("WebIdentityToken"))
        self.answering.wait()
        if self.calls[-1] != self.token or form != {
            "Action": "AssumeRoleWithWebIdentity",
            "Version": "2011-06-15",
            "RoleArn": self.ROLE,
            "RoleSessionName": "kvloft",
        }:
            error = f"<Code>InvalidIdentityToken</Code><Message>{self.calls[-1]}</Message>"
            return 400, f"<ErrorResponse><Error>{error}</Error></ErrorResponse>"
        key, secret, token = self.keys()
        self.issued += [key, secret, token]
        expiry = datetime.datetime.now(datetime.timezone.utc)
        expiry += datetime.timedelta(seconds=self.lifetime_s)
        return 200, (
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>"
            f"<AccessKeyId>{key}</AccessKeyId><SecretAccessKey>{secret}</SecretAccessKey>"
            f"<SessionToken>{token}</SessionToken><Expiration>{expiry:%FT%TZ}</Expiration>"
            "</Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
        )


class StsHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        status, text = self.server.answer(dict(urllib.parse.parse_qsl(form)))
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def sts(minio, tmp_path):
    with Sts(minio.temporary_keys, tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.answering.set()
        server.shutdown()


def test_a_web_identity_is_renewed_early_from_the_latest_token(start_daemon, minio, sts):
    sts.lifetime_s = 8
    daemon = start_daemon(*tier(minio, minio.new_bucket()), env=sts.env)
    write(daemon)
    sts.answering.clear()
    sts.token, sts.lifetime_s = "second.web+token", 3600
    sts.token_file.write_text(sts.token)
    wait_until(lambda: sts.token in sts.calls, "a renewal")

    # It is still under way, and the old keys still serve.
    written = daemon.tier("s3")["written_bytes"]
    write(daemon, "while renewing")
    assert daemon.tier("s3")["written_bytes"] == 2 * written > 0
    sts.answering.set()
    oracle.reboot(daemon)
    wait_for_hit(daemon, "while renewing")
    said = all_that_it_says(daemon)
    assert not any(secret in said for secret in [*sts.issued, "web+token"])


def test_a_web_identity_is_renewed_when_no_thread_can_start(minio, sts):
    sts.lifetime_s = 8
    with WithThreadLimit(*tier(minio, minio.new_bucket()), env=sts.env) as daemon:
        with daemon.out_of_threads():
            calls = len(sts.calls)
            wait_until(lambda: len(sts.calls) > calls or not daemon.running, "a renewal")
            assert daemon.running, daemon.log()
        write(daemon)
        assert daemon.tier("s3")["written_bytes"] > 0


def test_keys_that_the_server_refuses_early_are_replaced(start_daemon, minio, sts):
    good = sts.keys
    bucket = minio.new_bucket()
    sts.lifetime_s, expired = 2, threading.Event()

    def keys():
        if not expired.is_set():
            return good()
        sts.lifetime_s, sts.keys = 3600, good
        return [*good()[:2], "revoked"]

    sts.keys = keys
    daemon = start_daemon(*tier(minio, bucket), env=sts.env)
    expired.set()
    wait_until(lambda: "revoked" in sts.issued[:-3], "keys in place of the refused ones")
    wait_until(lambda: daemon.tier("s3")["healthy"], "the tier to be healthy")
    round_trip(daemon)


def test_a_refused_web_identity_is_named_and_not_quoted(minio, sts):
    sts.token = "another"
    said = refusal(tier(minio, minio.new_bucket()), sts.env)
    assert "InvalidIdentityToken" in said
    assert Sts.ROLE in said
    assert "web+token" not in said
