"""Progress reporting, with a mock clock."""

import sys
import time
from unittest.mock import Mock

import pytest

from guidecap.base import progress


@pytest.fixture
def clock(monkeypatch):
    mock_clock = Mock(return_value=0)
    monkeypatch.setattr(progress, "monotonic", mock_clock)
    monkeypatch.setattr(progress, "POLL_INTERVAL_SECONDS", 0.002)
    return mock_clock


def wait_for_output(capsys, timeout=10):
    deadline = time.monotonic() + timeout
    stderr = ""
    while not stderr.endswith("\n") and time.monotonic() < deadline:
        time.sleep(0.01)
        stderr += capsys.readouterr().err
    return stderr


def test_progress_without_terminal_is_logged_even_if_it_does_not_advance(clock, capsys):
    with progress.track_progress("features", 5000, "images") as advance_progress:
        clock.return_value = 20
        assert wait_for_output(capsys) == "features: 0/5,000 images, 0:00:20 elapsed\n"
        for clock.return_value in 21, 29, 37:
            advance_progress(400)
        clock.return_value = 40
        assert wait_for_output(capsys) == "features: 1,200/5,000 images, 50.0/s, 0:01:16 left\n"


@pytest.mark.parametrize("warm_up_seconds", [0, 5, 40])
@pytest.mark.parametrize("worker_offsets", [[0], [0, 0], [0, 3], [0, 0.1, 0.2, 2]])
def test_estimate_is_close_despite_warm_up_and_bursts(clock, warm_up_seconds, worker_offsets):
    batch_size = 8
    batch_seconds = 25
    expected_rate = batch_size * len(worker_offsets) / batch_seconds
    estimator = progress.ProgressEstimator(1000, "images")
    rates_by_round = []
    for round_number in range(1, 6):
        for offset in worker_offsets:
            clock.return_value = warm_up_seconds + round_number * batch_seconds + offset
            for _ in range(batch_size):
                estimator.add_completed(1)
        rates_by_round.append(estimator.rate)
    assert rates_by_round[0] is None
    assert rates_by_round[2] is not None
    for rate in filter(None, rates_by_round):
        assert rate == pytest.approx(expected_rate, rel=0.1)


def test_heartbeat_is_logged_only_after_silence_and_outside_tracked_work(clock, capsys):
    with progress.log_heartbeat("train"):
        clock.return_value = 15
        progress.log_message("loaded")
        clock.return_value = 30
        time.sleep(0.05)
        assert capsys.readouterr().err == "loaded\n"
        clock.return_value = 35
        assert wait_for_output(capsys) == "train: running, 0:00:35 elapsed\n"
        with progress.track_progress("epoch", 9, "captions"):
            clock.return_value = 60
            assert wait_for_output(capsys) == "epoch: 0/9 captions, 0:00:25 elapsed\n"
    clock.return_value = 1000
    time.sleep(0.05)
    assert not capsys.readouterr().err


def test_progress_on_terminal_draws_a_bar(monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.track_progress("features", 10, "images") as advance_progress:
        advance_progress(4)
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert "━" in stderr
    assert "4/10 images" in stderr
