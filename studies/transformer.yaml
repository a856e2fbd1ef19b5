# All parameters were selected on Flickr8k's val split.
title: The Transformer on SigLIP 2
params: {decoder: transformer, features.backbone: google/siglip2-base-patch16-224}
rows:
  without self-critical training:
    params: {reinforce.epochs: 0}
  its defaults:
  reranked by SigLIP 2:
    params: {decode: {rerank_model: google/siglip2-base-patch16-224, rerank: 4}}
