"""A failed download is reported in one line. One local server acts as both the hub and the proxy."""

import errno
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest

from guidecap.base.errors import UserError
from guidecap.images.encoders import BackboneEncoder

DOWNLOAD_SCRIPT = """
import time
from guidecap.base.errors import exit_on_error
from guidecap.compute.process import configure_process
from guidecap.images.encoders import BackboneEncoder

configure_process()
time.sleep = lambda seconds: None  # skips the delay between retries
with exit_on_error():
    BackboneEncoder.resolve("vgg16.tv_in1k")
"""


class FailingHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.path, self.headers["User-Agent"]))
        self.send_response(200)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": '"b"', "Content-Length": "1000"}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"truncated")

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("variables", "expected_cause"),
    [
        ({"HF_ENDPOINT": "http://{}"}, "peer closed connection"),
        ({"HF_ENDPOINT": "https://{}", "HTTPS_PROXY": "http://{}"}, "407"),
        ({"HF_ENDPOINT": "https://{}", "ALL_PROXY": "socks4://{}"}, "proxy"),
        ({"HF_ENDPOINT": "https://{}", "ALL_PROXY": "socks5://{}"}, "SOCKS"),
    ],
    ids=["truncated", "407", "socks4", "socks5"],
)
def test_failed_download_is_one_line_and_sends_no_telemetry(
    variables, expected_cause, server, tmp_path, pytestconfig
):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not ("PROXY" in name.upper() or name.startswith("HF_"))
    }
    address = f"127.0.0.1:{server.server_port}"
    environment |= {name: value.format(address) for name, value in variables.items()}
    environment |= {"HF_HOME": str(tmp_path), "PYTHONPATH": str(pytestconfig.rootpath / "pipeline")}
    result = subprocess.run(
        [sys.executable, "-c", DOWNLOAD_SCRIPT], env=environment, capture_output=True, text=True
    )
    last_line = result.stderr.splitlines()[-1]
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert last_line.startswith("The weights of vgg16.tv_in1k could not be fetched")
    assert expected_cause in last_line
    assert all(path.endswith(".safetensors") and "torch" not in agent for path, agent in server.requests)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        RuntimeError(f"Data processing error: IO Error: {os.strerror(errno.ENOSPC)} (os error 28)"),
    ],
    ids=["http", "xet"],
)
def test_full_disk_is_reported_with_the_cache_directory(error, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(UserError, match=r"the disk is full\. Free space in .* HF_HOME") as exception_info:
        BackboneEncoder.resolve("vgg16.tv_in1k")
    assert exception_info.value.__cause__ is error
