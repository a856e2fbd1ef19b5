# Run it on Flickr8k. Each training subset contains the smaller ones, and val is reduced in proportion.
title: ret-glstm with the default recipe, on subsets of the training images
params: {decoder: ret-glstm}
rows:
  100 images, one caption each:
    params: {dataset: {max_train: 100, max_val: 12, max_captions: 1}}
  100 images:
    params: {dataset: {max_train: 100, max_val: 12}}
  500 images, one caption each:
    params: {dataset: {max_train: 500, max_val: 62, max_captions: 1}}
  500 images:
    params: {dataset: {max_train: 500, max_val: 62}}
