import pytest

from tests.scoring.factories import generate_caption, generate_corpus


@pytest.fixture(scope="session")
def caption_factory():
    return generate_caption


@pytest.fixture(scope="session")
def corpus_factory():
    return generate_corpus
