# Run it on RSICD (Lu, Wang, Zheng and Li, 2018) with its official splits. All parameters were selected on val.
title: The Transformer on satellite images
params:
  decoder: transformer
  features.backbone: google/siglip2-base-patch16-224
  decode: {length_norm: min-hinge, rerank: 6}
rows:
  without self-critical training:
    params: {reinforce.epochs: 0}
  with it:
