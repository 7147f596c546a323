"""Through the app object alone: nothing here opens a socket."""

import threading

import pytest
from fastapi.testclient import TestClient

from endolens.core.errors import UsageError
from endolens.media.video.capture import CaptureSource
from endolens.server.access_control import AccessPolicy
from endolens.server.app import create_app
from endolens.server.live_app import create_live_app
from endolens.workflows.live.frame_reader import FrameReader
from endolens.workflows.live.session import LiveSession

ROUTES = ("/", "/static/icon.svg", "/api/health", "/api/openapi.json", "/api/frame")


@pytest.fixture(params=["serve", "live"])
def create_client(request, predictor):
    def make_client(access):
        live = LiveSession(predictor, FrameReader(CaptureSource("none", list), threading.Event()))
        app = create_app(predictor, access) if request.param == "serve" else create_live_app(live, access)[0]
        return TestClient(app, base_url="http://127.0.0.1:8000")

    return make_client


def get_status(client, **headers):
    return client.get("/api/health", headers={k.replace("_", "-"): v for k, v in headers.items()}).status_code


def test_host_header_is_checked(create_client):
    client = create_client(AccessPolicy.from_options("127.0.0.1"))
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1:9", "[::1]:8000"):
        assert get_status(client, host=host) == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.example", "192.0.2.1", "a@localhost", ""):
        assert get_status(client, host=host) == 403


def test_origin_header_is_checked(create_client):
    client = create_client(AccessPolicy())
    assert get_status(client, origin="http://127.0.0.1:8000", sec_fetch_site="same-origin") == 200
    for origin in ("http://other.example", "http://127.0.0.1:8001", "null"):
        assert get_status(client, origin=origin) == 403
        assert client.post("/api/predict", headers={"origin": origin}).status_code == 403
    assert get_status(client, sec_fetch_site="cross-site") == 403
    assert client.get("/", headers={"sec-fetch-site": "cross-site"}).status_code == 200


def test_token_is_generated_for_non_loopback_hosts():
    assert [AccessPolicy.from_options(host).token for host in ("127.0.0.1", "127.0.0.2", "::1", "localhost")] == [
        None
    ] * 4
    tokens = {AccessPolicy.from_options(host).token for host in ("0.0.0.0", "::", "", "192.0.2.1", "lab.example")}
    tokens.add(AccessPolicy.from_options("127.0.0.1", allowed_hosts=["proxy.example"]).token)
    assert len(tokens) == 6 and all(len(token) >= 32 for token in tokens)
    for weak in ("", "short", "twelve or more; with spaces"):
        with pytest.raises(UsageError):
            AccessPolicy.from_options("0.0.0.0", weak)


def test_every_route_requires_token(create_client):
    client = create_client(access := AccessPolicy.from_options("0.0.0.0", allowed_hosts=["lab.example"]))
    assert {client.get(route).status_code for route in ROUTES} == {401}
    assert client.post("/api/predict").status_code == client.get("/?token=é").status_code == 401
    assert get_status(client, authorization=f"Bearer {access.token[:-1]}") == 401
    for host, expected in (("192.0.2.1:8000", 200), ("lab.example", 200), ("other.example", 403)):
        assert get_status(client, authorization=f"Bearer {access.token}", host=host) == expected


def test_token_url_sets_cookie_and_redirects(create_client):
    client = create_client(access := AccessPolicy.from_options("0.0.0.0"))
    page = client.get(f"/?token={access.token}")
    assert page.status_code == 200 and access.token not in f"{page.url}{page.text}"
    assert "httponly" in page.history[0].headers["set-cookie"].lower() and get_status(client) == 200


def test_every_response_has_security_headers(create_client):
    client = create_client(AccessPolicy())
    for response in [*map(client.get, ROUTES[:4]), client.get("/nothing"), client.get("/", headers={"host": "x"})]:
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert response.headers["cache-control"] == "no-store"
