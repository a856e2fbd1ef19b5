# Run it on Flickr8k. The subsets are those of small-sets, with a test split small enough for a laptop.
title: smolvlm without a guide, on subsets of the training images
params: {decoder: smolvlm, decoders.smolvlm.guide: none, dataset.max_test: 200}
rows:
  no training:
    params: {dataset: {max_train: 100, max_val: 12}, train.epochs: 0}
  100 images:
    params: {dataset: {max_train: 100, max_val: 12}}
  500 images:
    params: {dataset: {max_train: 500, max_val: 62}}
