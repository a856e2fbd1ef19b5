import errno
import io
import json
import random

import pytest
from PIL import Image

from guidecap.datasets import corrections
from guidecap.server.review.messages import CaptionChanges, Cursor, Ranking, Status, Suspicion
from guidecap.server.review.session import PINNED_COUNT
from tests.defaults import REPOSITORY_ROOT


def fetch_view(client, **request):
    response = client.post("/api/view", json=request)
    assert response.status_code == 200, response.text
    return response.json()


def list_upcoming_names(client, **request):
    return [item["name"] for item in fetch_view(client, **request)["upcoming"]]


def save_captions(client, image, *texts, draft=None, revision=None):
    if revision is None:
        revision = fetch_view(client, sha256=image.sha256)["current"]["revision"]
    captions = [{"text": text, "draft": draft} for text in texts]
    content = json.dumps({"sha256": image.sha256, "revision": revision, "captions": captions})
    return client.post("/api/save", content=content, headers={"Content-Type": "application/json"})


def undo_change(client, response):
    return client.post("/api/undo", json={"change_id": response.json()["change_id"]})


def replace_text(client, search, replacement, **options):
    rule = {"search": search, "replacement": replacement, **options}
    digest = client.post("/api/replace/preview", json=rule).json()["digest"]
    return client.post("/api/replace", json={"rule": rule, "digest": digest})


@pytest.mark.parametrize(
    ("dataset_captions", "text", "draft", "expected_origin"),
    [
        ([], "A gull.", "A gull.", "accepted"),
        ([], " A  gull. ", None, "accepted"),
        ([], "Two gulls.", "A gull.", "accepted"),  # an alternative
        ([], "An older draft.", None, "accepted"),
        ([], "A tern.", "A gull.", "edited"),
        ([], "A tern.", None, "written"),
        (["A car."], "A gull.", "A gull.", "accepted"),
        (["A car."], "A tern.", None, "written"),
        (["A gull."], "A gull.", None, "confirmed"),  # the model reproduces its training caption
    ],
)
def test_saved_caption_has_its_origin(harness, dataset_captions, text, draft, expected_origin):
    image = harness.add_image("a", dataset_captions, drafts=["An older draft."])
    harness.add_drafts(image, ["A gull.", "Two gulls."])
    assert save_captions(harness.create_client(), image, text, draft=draft).status_code == 200
    assert harness.read_saved_captions(image) == [(" ".join(text.split()), expected_origin)]


def test_draft_with_new_punctuation_is_stored_as_accepted(harness):
    image = harness.add_image("a", drafts=["a gull"])
    save_captions(harness.create_client(), image, "A gull.", draft="a gull")
    [correction] = corrections.read_corrections(harness.directory)[image.sha256]
    assert (correction.text, correction.origin) == ("A gull.", "accepted")


def test_accepted_draft_is_not_confirmed_after_it_is_copied_into_the_dataset(harness):
    image = harness.add_image("a", drafts=["A gull."])
    save_captions(harness.create_client(), image, "A gull.")
    image.captions.append("A gull.")
    assert save_captions(harness.create_client(), image, "A gull.").status_code == 200
    assert harness.read_saved_captions(image) == [("A gull.", "accepted")]


def test_random_edits_of_several_captions_are_saved_exactly_and_undone_in_reverse(harness):
    image = harness.add_image("a", ["one", "two", "two", "three  words here"], drafts=["draft"])
    client = harness.create_client()
    generator = random.Random(0)
    history = []
    for _ in range(25):
        texts = generator.sample(
            ["one", "two", "three words here", "draft", "x", "y"], generator.randint(1, 5)
        )
        history.append((harness.read_saved_captions(image), save_captions(client, image, *texts)))
        origin_by_text = dict(harness.read_saved_captions(image))
        assert origin_by_text.keys() == set(texts)
        assert [text for text, origin in origin_by_text.items() if origin == "accepted"] == (
            ["draft"] if "draft" in texts else []
        )
    for previous_captions, response in reversed(history):
        assert undo_change(client, response).status_code == 200
        assert harness.read_saved_captions(image) == previous_captions


def test_stale_save_and_stale_undo_are_rejected_across_servers(harness):
    image = harness.add_image("a")
    first_client = harness.create_client()
    second_client = harness.create_client()
    response = save_captions(first_client, image, "first", revision=0)
    assert save_captions(second_client, image, "second", revision=0).status_code == 409
    assert harness.read_saved_captions(image) == [("first", "written")]
    save_captions(second_client, image, "second")
    assert undo_change(first_client, response).status_code == 409
    assert undo_change(second_client, response).status_code == 409
    assert harness.read_saved_captions(image) == [("second", "written")]


@pytest.mark.parametrize("texts", [[], [" "], ["..."], ["x" * 2001], ["\ud800"]])
def test_invalid_captions_are_rejected(harness, texts):
    image = harness.add_image("a", ["kept"])
    assert save_captions(harness.create_client(), image, *texts).status_code == 400
    assert harness.read_saved_captions(image) == [("kept", "dataset")]


def test_failed_write_is_reported(harness, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    image = harness.add_image("a")
    client = harness.create_client()
    monkeypatch.setattr(corrections, "_append_lines", raise_disk_full)
    response = save_captions(client, image, "text")
    assert response.status_code == 500
    assert "No space left" in response.text
    assert fetch_view(client)["counts"]["uncaptioned"] == 1


def test_replacement_neither_saves_drafts_nor_reviews_images(harness):
    drafted = harness.add_image("drafted", drafts=["A gull."])
    accepted = harness.add_image("accepted", drafts=["One gull."])
    unchecked = harness.add_image("unchecked", ["The Gull flies.", "A gully."])
    confirmed = harness.add_image("confirmed", ["gull, gull"])
    client = harness.create_client()
    save_captions(client, accepted, "One gull.")
    save_captions(client, confirmed, "gull, gull")
    previous_captions = list(map(harness.read_saved_captions, harness.images))

    response = replace_text(client, "gull", r"\1 tern")
    assert response.json()["caption_count"] == 3
    assert harness.read_saved_captions(drafted) == []
    assert harness.read_saved_captions(accepted) == [(r"One \1 tern.", "accepted")]
    assert harness.read_saved_captions(unchecked) == [
        (r"The \1 tern flies.", "written"),
        ("A gully.", "dataset"),
    ]
    assert harness.read_saved_captions(confirmed) == [(r"\1 tern, \1 tern", "written")]
    second_response = replace_text(client, "gully", "ditch")
    assert fetch_view(client)["counts"] == {"uncaptioned": 1, "unchecked": 1, "all": 4}

    undo_change(client, second_response)
    undo_change(client, response)
    assert list(map(harness.read_saved_captions, harness.images)) == previous_captions


def test_replaced_draft_stays_a_draft_when_saved_again(harness):
    image = harness.add_image("a", drafts=["A gull."])
    client = harness.create_client()
    save_captions(client, image, "A gull.")
    replace_text(client, "gull", "tern")
    for text, expected_origin in ("A tern.", "accepted"), ("Mine.", "written"), ("A tern.", "accepted"):
        save_captions(client, image, text)
        assert harness.read_saved_captions(image) == [(text, expected_origin)]


@pytest.mark.parametrize(
    ("search", "options", "expected_text"),
    [
        ("cat", {}, "X, X. cats a.b"),
        ("cat", {"match_case": True}, "Cat, X. cats a.b"),
        ("cat", {"whole_words": False}, "X, X. Xs a.b"),
        (".", {}, "Cat, catX cats aXb"),
    ],
)
def test_replacement_options(harness, search, options, expected_text):
    image = harness.add_image("a", ["Cat, cat. cats a.b"])
    replace_text(harness.create_client(), search, "X", **options)
    assert harness.read_saved_captions(image) == [(expected_text, "written")]


def test_replacement_changes_nothing_after_a_stale_preview_or_if_a_caption_would_be_empty(harness):
    first = harness.add_image("first", ["a gull"])
    second = harness.add_image("second")
    client = harness.create_client()
    rule = {"search": "gull", "replacement": "tern"}
    digest = client.post("/api/replace/preview", json=rule).json()["digest"]
    save_captions(client, second, "gull")
    assert client.post("/api/replace", json={"rule": rule, "digest": digest}).status_code == 409
    response = client.post("/api/replace/preview", json=rule | {"replacement": ""})
    assert "second: a caption would have no word" in response.text
    assert harness.read_saved_captions(first) == [("a gull", "dataset")]


def test_new_ranking_applies_after_the_pinned_images(harness):
    images = [harness.add_image(str(index)) for index in range(10)]
    client = harness.create_client()
    assert list_upcoming_names(client) == ["0", "1", "2"]
    harness.worker.ranking = Ranking([image.sha256 for image in reversed(images)], {})
    client.post("/api/skip", json={"sha256": images[0].sha256})
    save_captions(client, images[1], "text")
    assert PINNED_COUNT == 4
    assert list_upcoming_names(client) == ["2", "3", "9"]
    cursor = [request for request in harness.worker.requests if isinstance(request, Cursor)][-1]
    assert cursor.draft_hashes == [images[index].sha256 for index in (2, 3, 9, 8, 7, 6, 5, 4)]
    assert CaptionChanges({images[1].sha256: ["text"]}, set()) in harness.worker.requests


def test_unchecked_images_wait_for_their_rank_unless_the_worker_has_failed(harness):
    harness.add_image("a", ["one"])
    image = harness.add_image("b", ["two"])
    client = harness.create_client()
    assert list_upcoming_names(client) == []
    harness.worker.ranking.suspicions[image.sha256] = Suspicion("two", [], [])
    assert list_upcoming_names(client) == ["b"]
    harness.worker.status = Status("failed", has_failed=True)
    assert list_upcoming_names(client) == ["b", "a"]


def test_search_matches_names_and_captions_cyclically(harness):
    images = [
        harness.add_image(*fields) for fields in [("a", ["Gull"]), ("b", ["x"]), ("gull\udcff",), ("z",)]
    ]
    client = harness.create_client()
    assert list_upcoming_names(client, queue="all", query="GULL", sha256=images[1].sha256) == [
        "gull\udcff",
        "a",
    ]
    assert save_captions(client, images[2], "text").status_code == 200


def test_images_are_served_as_bounded_jpeg_by_hash_only(harness, tmp_path):
    Image.new("RGB", (4000, 1000)).save(tmp_path / "large.png")
    large = harness.add_image("large", path=tmp_path / "large.png")
    heic = harness.add_image("heic", path=REPOSITORY_ROOT / "tests/images/sideways.heic")
    client = harness.create_client()
    decoded = [
        Image.open(io.BytesIO(client.get(f"/api/images/{item.sha256}").content)) for item in (large, heic)
    ]
    assert [image.format for image in decoded] == ["JPEG", "JPEG"]
    assert decoded[0].size == (1600, 400)
    assert client.get("/api/images/large.png").status_code == 400
    Image.new("RGB", (8, 8)).save(large.path)
    assert "has been changed" in client.get(f"/api/images/{large.sha256}").text


def test_every_api_route_requires_the_token(harness):
    client = harness.create_client()
    client.headers.clear()
    api_routes = [route for route in client.app.routes if route.path.startswith("/api/")]
    assert {client.request(*route.methods, route.path).status_code for route in api_routes} == {401}
    assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
