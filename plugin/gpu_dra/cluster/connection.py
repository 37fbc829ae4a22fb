"""The HTTP connections for a kubeconfig, or for the pod's service account.

lightkube reads them and sets up TLS and tokens. This adds what client-go does and it does not.
"""

import contextlib
import ssl
import time
import urllib.request
import weakref
from ipaddress import ip_address, ip_network
from pathlib import Path

import httpx2
import lightkube
import yaml
from lightkube.config import client_adapter

from gpu_dra.errors import PluginError

# No cap, or slow requests would hold up the others. Idle connections save the next TLS handshake.
_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=16, keepalive_expiry=90)
# A rotated token works on for a year, so waiting for a 401 would keep a stale one in use.
TOKEN_SECONDS = 60.0


class Connection:
    def __init__(self, kubeconfig: Path | None) -> None:
        try:
            config, fields = _read(kubeconfig)
            _adjust_user(config)
            settings = client_adapter.ConnectionParams().httpx_params(config)
            # Python 3.13 would refuse CAs that every other part of the cluster accepts.
            settings["verify"].verify_flags &= ~ssl.VERIFY_X509_STRICT
            self.server = _with_scheme(config.cluster.server, "https").rstrip("/")
            proxy = fields.get("proxy-url") or proxy_for(self.server)
            # A whole client would add cookies and redirects, and a third to each request's time.
            self._http = httpx2.HTTPTransport(settings["verify"], limits=_LIMITS, proxy=proxy)
        except Exception as error:  # lightkube lets the errors of its parsers through.
            source = f"the kubeconfig {kubeconfig}" if kubeconfig else "the pod's service account"
            raise PluginError(
                f"cannot use {source}: {type(error).__name__}: {error}; "
                "set KUBECONFIG to a working kubeconfig, or run the plugin in a pod"
            ) from error
        # Once it has been replaced, and the last request on it has ended.
        weakref.finalize(self, self._http.close).atexit = False
        self._user, self._auth = config.user, settings["auth"]
        self._token_read_at = time.monotonic()
        self._server_name = fields.get("tls-server-name")

    def send(self, request: httpx2.Request, timeout: httpx2.Timeout) -> httpx2.Response:
        """The caller reads and closes the response."""
        try:
            request = self._with_token(request)
        except UnicodeError as error:
            raise httpx2.LocalProtocolError("the token is not text") from error
        request.extensions = {"timeout": timeout.as_dict(), "sni_hostname": self._server_name}
        return self._http.handle_request(request)

    def _with_token(self, request: httpx2.Request) -> httpx2.Request:
        if time.monotonic() - self._token_read_at > TOKEN_SECONDS:
            self._auth, self._token_read_at = client_adapter.user_auth(self._user), time.monotonic()
        return next(self._auth.sync_auth_flow(request)) if self._auth else request


def _read(kubeconfig: Path | None) -> tuple[lightkube.SingleConfig, dict[str, str]]:
    """Also gives the cluster's fields as written, of which lightkube drops some."""
    if kubeconfig:
        try:
            content = yaml.safe_load(kubeconfig.expanduser().read_bytes())
        except yaml.MarkedYAMLError as error:  # Its text quotes the line, which may be the token's.
            line = error.problem_mark and error.problem_mark.line + 1
            raise ValueError(f"line {line}: {error.problem}") from None
        config = lightkube.KubeConfig.from_dict(content, kubeconfig.expanduser()).get()
        clusters = {entry["name"]: entry["cluster"] for entry in content["clusters"]}
    else:
        config, clusters = lightkube.KubeConfig.from_service_account().get(), {}
    assert config is not None
    return config, clusters.get(config.context.cluster, {})


def _adjust_user(config: lightkube.SingleConfig) -> None:
    if config.user is None or config.user.exec:
        kind = "runs a program" if config.user else "is missing"
        raise ValueError(f"its user {kind}; give it a token or a certificate")
    if config.user.token_file:
        config.user.token_file = str(config.abs_file(config.user.token_file))
    config.user.token = config.user.token and config.user.token.strip()


def proxy_for(url: str) -> str | None:
    """By Go's rules, which know no ALL_PROXY and take address ranges in NO_PROXY."""
    server, proxies = httpx2.URL(url), urllib.request.getproxies_environment()
    proxies["no"] = f"{proxies.get('no', '')},localhost,127.0.0.0/8,::1".replace("*.", ".")
    for entry in map(str.strip, proxies["no"].split(",")):
        with contextlib.suppress(ValueError):
            if entry == "*" or ip_address(server.host) in ip_network(entry, strict=False):
                return None
    bypasses = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
    usual_port = ":443" if server.scheme == "https" else ":80"
    address = server.netloc.decode() + ("" if server.port else usual_port)
    proxy = None if bypasses(address, proxies) else proxies.get(server.scheme)
    return proxy and _with_scheme(proxy, "http")


def _with_scheme(address: str, default: str) -> str:
    return address if "://" in address else f"{default}://{address}"
