"""Fit TF-IDF on the training captions, and transform the captions of every split."""

import pandas as pd
from scipy import sparse

from guidecap.base import paths
from guidecap.text.bow import BagOfWords
from guidecap.text.params import BowParams


def main(params: BowParams) -> None:
    captions = pd.read_parquet(paths.CAPTIONS)
    train_texts = captions.text[captions.split == "train"].tolist()
    bag_of_words = BagOfWords.fit_texts(train_texts, params)
    bag_of_words.save(paths.BOW)
    bag_of_words.build_lexicon(train_texts).save(paths.BOW)
    tfidf = bag_of_words.transform_texts(captions.text.tolist())
    sparse.save_npz(paths.BOW / "tfidf.npz", tfidf, compressed=False)
