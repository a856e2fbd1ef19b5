"""Batches in parallel threads give the same results as sequential batches."""

import itertools
import threading
import time

import pytest
import torch

from guidecap.compute import process
from guidecap.compute.workers import map_in_threads, raise_if_cancelled
from guidecap.generation import generator
from guidecap.semantic.guides import NoGuide
from guidecap.text.corpus import END
from tests.decoders import factories
from tests.defaults import RECURRENT_DECODERS, load_config

TIMEOUT_SECONDS = 30


def test_results_are_ordered_and_read_ahead_is_bounded():
    items = itertools.count()
    later_item_done = threading.Event()

    def negate_item(item):
        if item == 0:
            assert later_item_done.wait(TIMEOUT_SECONDS)
        later_item_done.set()
        return -item

    assert list(itertools.islice(map_in_threads(negate_item, items, 2), 4)) == [0, -1, -2, -3]
    assert next(items) <= 4 + 2 * 2


def test_error_cancels_running_workers():
    second_item_started = threading.Event()
    completed_items = []

    def process_item(item):
        if item == 0:
            second_item_started.wait(TIMEOUT_SECONDS)
            raise KeyError
        second_item_started.set()
        for _ in range(3000):
            raise_if_cancelled()
            time.sleep(0.01)
        completed_items.append(item)

    with pytest.raises(KeyError):
        list(map_in_threads(process_item, range(2), 2))
    assert not completed_items


def generate_captions(decoder_name, member_count, overrides):
    """Return the captions of 11 images, and the threads that decoded them."""
    architecture = factories.create_architecture(decoder_name)
    model = factories.create_model(architecture, vocabulary_size=260, member_count=member_count)
    image_table = factories.create_image_table(architecture, 11)
    threads = set()
    original_start = model.members[0].start

    def record_start(images):
        threads.add(threading.current_thread())
        return original_start(images)

    vars(model.members[0])["start"] = record_start
    params = load_config().decode.model_copy(update={"beam": 3, "max_length": 5} | overrides)
    caption_generator = generator.CaptionGenerator(model, NoGuide(), params)
    candidates_by_image = caption_generator(image_table, torch.arange(11).flip(0), candidate_count=2)
    return [[candidate.caption for candidate in candidates] for candidates in candidates_by_image], threads


@pytest.mark.parametrize(
    ("member_count", "overrides"), [(1, {}), (2, {"temperature": 1.0})], ids=["beam", "sample"]
)
@pytest.mark.parametrize("decoder_name", [*RECURRENT_DECODERS, "transformer", "smolvlm", "stepwise"])
def test_threaded_decoding_matches_single_batch(
    decoder_name, member_count, overrides, two_torch_threads, monkeypatch
):
    monkeypatch.setattr(process, "is_standalone", True)
    expected_captions, threads = generate_captions(decoder_name, member_count, overrides)
    assert threads == {threading.current_thread()}

    monkeypatch.setitem(generator.MAX_LOGITS_PER_STEP, "cpu", 200)
    captions, threads = generate_captions(decoder_name, member_count, overrides)
    assert captions == expected_captions
    assert torch.get_num_threads() == 2
    is_custom_decoder = decoder_name == "stepwise"
    assert (threading.current_thread() in threads) == is_custom_decoder


def test_cancelled_decoding_stops_at_its_next_step():
    architecture = factories.create_architecture("lstm")
    model = factories.create_model(architecture, vocabulary_size=7)
    image_table = factories.create_image_table(architecture, 1)
    decoding_started = threading.Event()
    step_count = 0

    def record_step(*_):
        nonlocal step_count
        step_count += 1
        decoding_started.set()

    model.decoder.output.bias.data[END] = -1e4
    model.decoder.output.register_forward_hook(record_step)
    params = load_config().decode.model_copy(update={"max_length": 5000, "length_norm": "none"})
    caption_generator = generator.CaptionGenerator(model, NoGuide(), params)

    def decode_images(image_count):
        return list(caption_generator(image_table, torch.arange(image_count)))

    results = map_in_threads(decode_images, [0, 1], 2)
    assert next(results) == []
    assert decoding_started.wait(TIMEOUT_SECONDS)
    results.close()
    assert step_count < 5000
