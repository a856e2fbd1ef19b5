"""Process-wide settings."""

import os

import pytest

from guidecap.compute import process


@pytest.mark.parametrize(("timeout", "expected"), [("1500000000", "2000000"), ("10", "10"), ("", "")])
def test_hub_timeout_is_lowered_only_above_the_epoll_limit(monkeypatch, timeout, expected):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", timeout)
    process.limit_hub_timeout()
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == expected
