"""`guidecap serve`, through a real socket, with httpx and the openai client."""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from guidecap import Captioner
from guidecap.datasets.origin import hash_text
from guidecap.server import batching, captioning
from guidecap.server.listener import DEFAULT_HOST, TOKEN_VARIABLE, open_listener
from tests.captioner.factories import STORED_CAPTIONER, write_context_captioner
from tests.defaults import REPOSITORY_ROOT
from tests.project import draw_shape
from tests.server.running import run_in_thread


@pytest.fixture(scope="module")
def captioner():
    return Captioner.load(STORED_CAPTIONER)


@pytest.fixture(scope="module")
def image_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index in range(8):
        draw_shape(directory / f"{index}.png", index)
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def images(image_files):
    return [file.read_bytes() for file in image_files]


@contextmanager
def connect_clients(captioner, default_context=None):
    """Start a server, and yield an httpx client and an OpenAI client of it."""
    with open_listener(DEFAULT_HOST, 0, generate_token=True) as listener:
        app = captioning.create_caption_app(captioner, listener.policy, default_context)
        token = listener.policy.token
        headers = {"Authorization": f"Bearer {token}"}
        with (
            run_in_thread(listener, app) as url,
            httpx.Client(base_url=url, headers=headers, trust_env=False, timeout=60) as http_client,
            openai.OpenAI(
                base_url=f"{url}/v1",
                api_key=token,
                max_retries=0,
                http_client=openai.DefaultHttpxClient(trust_env=False),
            ) as openai_client,
        ):
            yield http_client, openai_client


@pytest.fixture(scope="module")
def clients(captioner):
    with connect_clients(captioner) as clients:
        yield clients


@pytest.fixture
def http_client(clients):
    return clients[0]


@pytest.fixture
def openai_client(clients):
    return clients[1]


def create_message(*images):
    """Return a user's message. Each of `images` is a file's bytes or a URL."""
    urls = (
        image if isinstance(image, str) else f"data:image/png;base64,{base64.b64encode(image).decode()}"
        for image in images
    )
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [{"type": "text", "text": "Describe this image."}, *parts]}


def complete_chat(openai_client, *messages, **options):
    return openai_client.chat.completions.create(model="any", messages=messages, **options)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_response_equals_the_jsonl_of_the_caption_command(http_client, image_files, run_guidecap):
    options = "--model", STORED_CAPTIONER, "--format", "jsonl", "--n-best", 2, "--beam", 4, "--explain"
    for file in image_files[:2]:
        expected = json.loads(run_guidecap("caption", file, *options)[1])
        response = http_client.post("/caption?n_best=2&beam=4&explain=true", content=file.read_bytes())
        assert {"image": str(file)} | response.json() == expected
        assert expected["model_hash"] == hash_text(expected["caption"])


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        ("beam=33", "beam: Input should be less than or equal to 32"),
        ("beam=0", "beam"),
        ("beam=2&n_best=3", "gives 1 to 2 captions"),
        ("beam=2&top_p=0.5", "Set only one"),
        ("temperature=nan", "temperature"),
        ("prefix=zebra", "cannot spell"),
        ("path=0.png", "path: Extra inputs"),
        ("context=brand=Puma", "trained without context"),
        ("context=Puma", "COLUMN=VALUE"),
    ],
)
def test_invalid_option_is_named_in_error(http_client, images, query, expected_message):
    response = http_client.post(f"/caption?{query}", content=images[0])
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]


def test_body_must_be_the_bytes_of_an_image(http_client, image_files, images):
    for body in b"", str(image_files[0]).encode():
        assert "is not a JPEG" in http_client.post("/caption", content=body).json()["error"]["message"]
    assert http_client.post("/caption", files={"file": images[0]}).status_code == 415


def test_chat_completion_has_the_caption_and_its_hash(openai_client, captioner, images):
    expected = captioner.caption(images)
    assert len(set(expected)) > 1
    history = [{"role": "system", "content": "You write captions."}]
    for image, caption in zip(images, expected, strict=True):
        history.append(create_message(image))
        completion = complete_chat(openai_client, *history, temperature=0, top_p=1, seed=-1, max_tokens=4096)
        (choice,) = completion.choices
        assert (choice.message.content, choice.finish_reason) == (caption, "stop")
        assert choice.model_hash == hash_text(caption)
        history.append({"role": "assistant", "content": caption})
    assert [model.id for model in openai_client.models.list()] == [completion.model]
    assert openai_client.models.retrieve(completion.model).id == completion.model


@pytest.mark.parametrize(
    ("options", "overrides"),
    [
        ({"top_p": 1}, {"beam": 4}),
        ({"temperature": 2, "seed": 7}, {"temperature": 2, "seed": 7}),
        ({"top_p": 0.99}, {"top_p": 0.99}),
        ({"max_completion_tokens": 2}, {"beam": 4, "max_length": 2}),
    ],
)
def test_chat_options_map_to_decode_parameters(openai_client, captioner, images, options, overrides):
    expected = next(captioner.stream(images[0], 4, **overrides)).candidates
    choices = complete_chat(openai_client, create_message(images[0]), n=4, **options).choices
    assert [choice.message.content for choice in choices] == [candidate.caption for candidate in expected]
    assert choices[0].finish_reason == ("length" if "max_length" in overrides else "stop")


def test_final_assistant_message_is_the_prefix(openai_client, images):
    completion = complete_chat(
        openai_client, create_message(images[0]), {"role": "assistant", "content": "blue"}
    )
    assert completion.choices[0].message.content.startswith("blue")


def test_streamed_completion_accumulates_to_the_plain_one(openai_client, images):
    arguments = {"model": "any", "messages": [create_message(images[0])], "n": 2}
    expected = openai_client.chat.completions.create(**arguments)
    with openai_client.chat.completions.stream(**arguments, stream_options={"include_usage": True}) as stream:
        actual = stream.get_final_completion()
    assert actual.usage == expected.usage
    assert len(actual.choices) == 2
    for actual_choice, expected_choice in zip(actual.choices, expected.choices, strict=True):
        assert actual_choice.message.content == expected_choice.message.content
        assert actual_choice.finish_reason == "stop"


def test_invalid_chat_request_raises_the_clients_exception(openai_client, http_client, images, image_files):
    cases = [
        (create_message(), {}, "has 0 images", "messages"),
        (create_message(*images[:2]), {}, "has 2 images", "messages"),
        (create_message(f"{http_client.base_url}/v1/models"), {}, "fetches no URL", "messages"),
        (create_message(image_files[0].as_uri()), {}, "reads no path", "messages"),
        (create_message("data:image/png;base64,é"), {}, "not valid base64", "messages"),
        (create_message(images[0][:99]), {"stream": True}, "corrupt", None),
        (create_message(images[0]), {"n": 33}, "32", "n"),
        (
            create_message(images[0]),
            {"response_format": {"type": "json_object"}},
            "text",
            "response_format.type",
        ),
    ]
    for message, options, expected_message, expected_parameter in cases:
        with pytest.raises(openai.BadRequestError, match=expected_message) as error:
            complete_chat(openai_client, message, **options)
        assert error.value.param == expected_parameter
    with pytest.raises(openai.AuthenticationError):
        openai_client.with_options(api_key="incorrect").models.list()
    for body in b"{", b"[]", b"\xff", b"[" * 10_000:
        assert http_client.post("/v1/chat/completions", content=body).status_code == 400


class BlockedWorker:
    """Blocks the worker in its first batch until `release_event` is set, and records batches and jobs."""

    def __init__(self, monkeypatch):
        self.release_event = threading.Event()
        self.batches = []
        self.jobs = []
        original_stream = Captioner.stream
        original_submit = batching.CaptionBatcher.submit_job

        def stream_when_released(captioner, images, *arguments, **options):
            self.batches.append(images)
            assert self.release_event.wait(30)
            if b"crash" in images:
                raise IndexError("an unexpected exception in an image decoder")
            return original_stream(captioner, images, *arguments, **options)

        def submit_and_record(batcher, job):
            original_submit(batcher, job)
            self.jobs.append(job)

        monkeypatch.setattr(Captioner, "stream", stream_when_released)
        monkeypatch.setattr(batching.CaptionBatcher, "submit_job", submit_and_record)

    def queue_request(self, executor, http_client, image, query=""):
        job_count = len(self.jobs)
        future = executor.submit(http_client.post, f"/caption?{query}", content=image)
        wait_until(lambda: len(self.jobs) > job_count and self.batches)
        return future


@pytest.mark.parametrize(("bad_image", "expected_status"), [(b"text", 400), (b"crash", 500)])
def test_concurrent_requests_share_a_batch_that_survives_a_bad_image(
    http_client, captioner, images, monkeypatch, bad_image, expected_status
):
    expected = captioner.caption(images) + captioner.caption(images[0], max_length=1)
    worker = BlockedWorker(monkeypatch)
    with ThreadPoolExecutor(10) as executor:
        futures = [worker.queue_request(executor, http_client, image) for image in images[:4]]
        bad_future = worker.queue_request(executor, http_client, bad_image)
        short_future = worker.queue_request(executor, http_client, images[0], "max_length=1")
        futures += [worker.queue_request(executor, http_client, image) for image in images[4:]]
        worker.release_event.set()
    assert [future.result().json()["caption"] for future in [*futures, short_future]] == expected
    assert bad_future.result().status_code == expected_status
    assert worker.batches[:2] == [images[:1], [*images[1:4], bad_image, *images[4:]]]


def test_queue_is_bounded_and_drops_a_disconnected_request(http_client, images, monkeypatch):
    monkeypatch.setattr(captioning, "MAX_PENDING_REQUESTS", 2)
    worker = BlockedWorker(monkeypatch)
    with ThreadPoolExecutor(2) as executor:
        futures = [worker.queue_request(executor, http_client, images[0])]
        with pytest.raises(httpx.ReadTimeout):
            http_client.post("/caption", content=images[1], timeout=httpx.Timeout(30, read=0.2))
        wait_until(lambda: len(worker.jobs) == 2 and worker.jobs[1].future.cancelled())
        futures.append(worker.queue_request(executor, http_client, images[2]))
        response = http_client.post("/caption", content=images[3])
        worker.release_event.set()
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    assert [future.result().status_code for future in futures] == [200, 200]
    assert worker.batches == [[images[0]], [images[2]]]


def test_context_of_a_request_overrides_that_of_the_server(tmp_path, images):
    captioner = Captioner.load(write_context_captioner(tmp_path / "captioner"))
    contexts = [{"brand": "Puma", "color": "red"}, {"brand": "a=b", "color": "red"}]
    expected = [next(captioner.stream(images[0], context=context)).candidates[0] for context in contexts]
    assert expected[0].log_probability != expected[1].log_probability
    with connect_clients(captioner, contexts[0]) as (http_client, _):
        for query, candidate in zip(["", "&context=brand=a=b"], expected, strict=True):
            record = http_client.post(f"/caption?n_best=1{query}", content=images[0]).json()
            assert record["candidates"][0]["log_probability"] == candidate.log_probability
    with connect_clients(captioner) as (_, openai_client):
        completion = complete_chat(
            openai_client, create_message(images[0]), extra_body={"context": contexts[1]}
        )
        assert completion.choices[0].confidence == expected[1].confidence
        with pytest.raises(openai.BadRequestError, match="trained with context"):
            complete_chat(openai_client, create_message(images[0]))


def test_command_rejects_an_invalid_option_before_serving(run_guidecap):
    exit_code, stdout, stderr = run_guidecap("serve", "--model", STORED_CAPTIONER, "--port", 0, "--seed", 1)
    assert (exit_code, stdout) == (1, "")
    assert "--seed is set" in stderr


@pytest.mark.slow
def test_command_serves_with_its_options_and_never_prints_the_token(captioner, images):
    token = "a-sufficiently-long-token"
    options = ["--model", STORED_CAPTIONER, "--port", "0", "--prefix", "blue"]
    with subprocess.Popen(
        [sys.executable, "-m", "guidecap", "serve", *options],
        cwd=REPOSITORY_ROOT / "pipeline",
        env=os.environ | {TOKEN_VARIABLE: token},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as process:
        try:
            first_line = process.stdout.readline()
            url = re.search(r"http://127\.0\.0\.1:\d+", first_line)[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                assert client.post("/caption", content=images[0]).status_code == 401
                response = client.post(
                    "/caption", content=images[0], headers={"Authorization": f"Bearer {token}"}
                )
            process.send_signal(signal.SIGINT)
            remaining_output, _ = process.communicate(timeout=60)
        finally:
            process.kill()
    assert [response.json()["caption"]] == captioner.caption(images[0], prefix="blue")
    assert token not in first_line
    assert (process.returncode, remaining_output) == (130, "")
