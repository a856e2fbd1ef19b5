# All parameters were selected on Flickr8k's val split.
title: Beyond the papers, with emb-glstm
params:
  decoder: emb-glstm
  text: {tokens: words, distinct: false}
  train.shared_masks: false
  decode: {length_norm: min-hinge, beam: 30, constrain: false, max_length: 24}
rows:
  VGG-16 fc7: {}
  VGG-16 pyramid:
    params: {features.pyramid: true}
  VGG-16 pyramid, ensemble of 3:
    params: {features.pyramid: true, train.members: 3}
  VGG-16 pyramid, flips, ensemble of 3:
    params: {features.pyramid: true, features.flip: true, train.members: 3}
  SigLIP, ensemble of 3:
    params: {features.backbone: google/siglip-base-patch16-224, cca.ridge: 0.3, train.members: 3}
  SigLIP, 512 units, ensemble of 3, beam 100:
    params:
      features.backbone: google/siglip-base-patch16-224
      cca.ridge: 0.3
      decoders.emb-glstm.hidden: 512
      train.members: 3
      decode.beam: 100
      decode.rerank: 4
