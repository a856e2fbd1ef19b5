"""The checks that both servers share, on a server with one route that returns the size of the body."""

import sys

import httpx
import pytest
from fastapi import Request

from guidecap.base.errors import UserError
from guidecap.server.app import create_app
from guidecap.server.listener import DEFAULT_HOST, TOKEN_VARIABLE, open_listener
from tests.server.running import run_in_thread

MAX_BODY_SIZE = 1000


@pytest.fixture(autouse=True)
def unset_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture(scope="module")
def client():
    with open_listener(DEFAULT_HOST, 0, generate_token=True, allowed_hosts=["Studio.test"]) as listener:
        app = create_app(listener.policy, max_body_size=MAX_BODY_SIZE, public_paths={"/"})

        @app.post("/size")
        async def measure_body(request: Request, factor: int = 1):
            return factor * len(await request.body())

        app.get("/")(lambda: "public")
        headers = {"Authorization": f"Bearer {listener.policy.token}"}
        with (
            run_in_thread(listener, app) as url,
            httpx.Client(base_url=url, headers=headers, trust_env=False) as client,
        ):
            yield client


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "studio.TEST"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "other.test@127.0.0.1"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer incorrect"}, 401),
        ({"Authorization": "Bearer é".encode()}, 401),
    ],
)
def test_headers_decide_access(client, headers, expected_status):
    response = client.post("/size", content=b"abc", headers=headers)
    assert response.status_code == expected_status
    assert response.json() == 3 if expected_status == 200 else response.json()["error"]["message"]


def test_public_path_needs_a_valid_host_but_no_token(client):
    assert client.get("/", headers={"Authorization": ""}).json() == "public"
    assert client.get("/", headers={"Host": "other.test"}).status_code == 403


@pytest.mark.parametrize("is_chunked", [False, True])
def test_body_size_is_limited(client, is_chunked):
    def post_bytes(size):
        return client.post("/size", content=iter([b"x"] * size) if is_chunked else b"x" * size)

    assert post_bytes(MAX_BODY_SIZE).json() == MAX_BODY_SIZE
    response = post_bytes(MAX_BODY_SIZE + 1)
    assert response.status_code == 413
    assert response.json()["error"]["type"] == "invalid_request_error"


def test_validation_error_names_the_parameter(client):
    response = client.post("/size?factor=x")
    assert response.status_code == 400
    assert response.json()["error"]["param"] == "factor"


@pytest.mark.parametrize("path", ["/docs", "/redoc", "/openapi.json"])
def test_documentation_pages_are_disabled(client, path):
    assert client.get(path).status_code == 404


def test_port_in_use_is_named_in_error(client):
    port = client.base_url.port
    with pytest.raises(UserError, match=f"Port {port} is already in use"), open_listener(DEFAULT_HOST, port):
        pass


def test_token_is_required_off_loopback():
    with pytest.raises(UserError, match=f"{TOKEN_VARIABLE} is required"), open_listener("0.0.0.0", 0):
        pass


def test_token_comes_from_the_environment_and_is_never_shown(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "a-sufficiently-long-token")
    with open_listener(DEFAULT_HOST, 0) as listener:
        assert listener.policy.token == "a-sufficiently-long-token"
        assert listener.policy.token not in repr(listener)
    monkeypatch.setenv(TOKEN_VARIABLE, "hunter2")
    with pytest.raises(UserError, match="at least 16") as error, open_listener(DEFAULT_HOST, 0):
        pass
    assert "hunter2" not in str(error.value)


def test_missing_extra_is_named_in_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(UserError, match=r"guidecap\[server\]"), open_listener(DEFAULT_HOST, 0):
        pass
