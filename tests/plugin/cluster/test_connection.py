"""What client-go does with a kubeconfig, a proxy and a connection that fails."""

import json
import ssl
import subprocess
import threading
from concurrent import futures

import pytest

from gpu_dra.cluster import connection
from gpu_dra.cluster.api import Api
from gpu_dra.errors import PassingError, PluginError
from gpu_dra.mock.api_server import ApiServer


def configure(server, cluster=(), user=()):
    config = json.loads(server.kubeconfig.read_text())
    config["clusters"][0]["cluster"].update(cluster)
    config["users"][0]["user"].update(user)
    server.kubeconfig.write_text(json.dumps(config))
    return server.kubeconfig


def answers(api, **options):
    return api.request("GET", "/version", dict, **options)["major"] == "1"


def openssl(folder, name, *options):
    """The CA has no key usage, like those that many installers make."""
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-nodes", "-config", "/dev/null", "-subj", f"/CN={name}"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
            *("-keyout", f"{name}.key", "-out", f"{name}.crt"),
            *(options or ("-addext", "basicConstraints=critical,CA:TRUE")),
        ],
        cwd=folder,
        check=True,
    )


@pytest.fixture
def secure(folder):
    """Its certificate is for the name api.test alone."""
    openssl(folder, "ca")
    signed = "-CA", "ca.crt", "-CAkey", "ca.key"
    openssl(folder, "api", *signed, "-addext", "subjectAltName=DNS:api.test")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "api.crt", folder / "api.key")
    server = ApiServer(folder, "node")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    cluster = {"server": f"https://127.0.0.1:{server.server_port}", "tls-server-name": "api.test"}
    configure(server, cluster | {"certificate-authority": "ca.crt"})
    with server:
        yield server


def test_a_ca_that_go_accepts_is_accepted_under_the_strict_default_of_python_3_13(
    secure, monkeypatch
):
    def strict(**options):
        context = usual(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    usual = ssl.create_default_context
    monkeypatch.setattr(ssl, "create_default_context", strict)
    assert answers(Api(secure.kubeconfig))


def test_the_server_must_have_the_name_that_the_kubeconfig_gives(secure):
    with pytest.raises(PluginError, match=r"other\.test.*check the certificates"):
        answers(Api(configure(secure, {"tls-server-name": "other.test"})))


def test_a_rotated_ca_is_picked_up(secure, folder):
    right = (folder / "ca.crt").read_bytes()
    openssl(folder, "ca")
    api = Api(secure.kubeconfig)
    (folder / "ca.crt").write_bytes(right)
    with pytest.raises(PassingError, match="check the certificates"):
        answers(api)
    assert answers(api)


def test_a_token_is_read_again_while_the_old_one_still_works(api, server, monkeypatch):
    assert answers(api)
    server.rotate_token()
    monkeypatch.setattr(connection, "TOKEN_SECONDS", 0)
    server.requests.clear()
    assert answers(api)
    assert len(server.requests) == 1, "the old token was sent first"


def test_one_timeout_does_for_all_the_sockets_that_died_in_silence(api, server):
    old, together, ended = set(), threading.Barrier(4), threading.Event()
    server.before_request = lambda *_: (old.add(threading.current_thread()), together.wait(30))
    with futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(answers, [api] * 4))
    server.before_request = lambda *_: threading.current_thread() in old and ended.wait(60)
    try:
        with pytest.raises(PassingError, match="ReadTimeout"):
            answers(api, seconds=0.1)
        assert answers(api)
    finally:
        ended.set()


def test_a_user_that_runs_a_program_is_refused_at_the_start(server):
    program = {"apiVersion": "client.authentication.k8s.io/v1", "command": "login"}
    with pytest.raises(PluginError, match="its user runs a program; give it a token"):
        Api(configure(server, user={"exec": program}))


def test_a_token_may_end_its_line_and_its_file_is_found_beside_the_kubeconfig(server):
    assert answers(Api(configure(server, user={"tokenFile": "token"})))
    assert answers(Api(configure(server, user={"tokenFile": None, "token": f"{server.token}\n"})))


def test_a_token_of_two_lines_is_not_shown(api, server):
    server.token_file.write_text("secret\nsecret")
    with pytest.raises(
        PluginError, match=r"^the plugin's token is not one line of text; correct it$"
    ):
        answers(api)


@pytest.mark.parametrize("content", [b"", "token".encode("utf-16"), "tök€n".encode()])
def test_a_token_file_that_is_being_rewritten_is_waited_for(api, server, content):
    server.token_file.write_bytes(content)
    with pytest.raises(PassingError):
        answers(api)
    server.rotate_token()
    assert answers(api)


def test_a_broken_line_is_named_but_not_shown(server):
    server.kubeconfig.write_text("users:\n- user:\n    token: secret: x\n")
    with pytest.raises(PluginError, match="line 3: mapping values") as raised:
        Api(server.kubeconfig)
    assert "secret" not in str(raised.value)


def test_a_server_without_a_scheme_speaks_tls(secure):
    assert answers(Api(configure(secure, {"server": f"127.0.0.1:{secure.server_port}"})))


def test_the_kubeconfigs_own_proxy_is_used(server):
    """The stand-in serves as the proxy too."""
    proxy = f"http://127.0.0.1:{server.server_port}"
    assert answers(Api(configure(server, {"server": "http://127.0.0.1:1", "proxy-url": proxy})))


@pytest.mark.parametrize(
    ("host", "environment", "proxy"),
    [
        ("10.96.0.1", {"https_proxy": "http://p:1"}, "http://p:1"),
        ("10.96.0.1", {"https_proxy": "p:1", "no_proxy": "10.97.0.0/16"}, "http://p:1"),
        ("10.96.0.1", {"all_proxy": "http://p:1", "http_proxy": "http://p:1"}, None),
        ("10.96.0.1", {"https_proxy": "p:1", "no_proxy": ".svc, 10.96.0.0/12"}, None),
        ("[fd00::1]", {"https_proxy": "p:1", "no_proxy": "fd00::/8"}, None),
        ("[fd00::1]", {"https_proxy": "p:1", "no_proxy": "[fd00::1]:443"}, None),
        ("[fd00::1]", {"https_proxy": "p:1", "no_proxy": "[fd00::1]:80"}, "http://p:1"),
        ("api.test", {"https_proxy": "p:1", "no_proxy": "*.test"}, None),
        ("api.test", {"https_proxy": "p:1", "no_proxy": "*"}, None),
        ("api.test", {"https_proxy": "p:1", "no_proxy": "api.test:443"}, None),
        ("127.0.0.1", {"https_proxy": "p:1"}, None),
    ],
)
def test_the_environment_names_a_proxy_by_gos_rules(monkeypatch, host, environment, proxy):
    monkeypatch.setattr("os.environ", environment)
    assert connection.proxy_for(f"https://{host}:443") == proxy
