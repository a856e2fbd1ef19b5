# Parameters that the paper omits follow NeuralTalk, its code base. Requires NLTK's WordNet data.
extends: glstm
title: The gLSTM paper's Tables 1 to 3, with its own recipe
params:
  features.backbone: vgg16.tv_in1k
  features.pyramid: false
  features.flip: false
  text.min_count: 5
  bow.normalise: lemma
  cca.leave_out: false
  retrieve.exclude_own: false
  train.optimizer: rmsprop
  train.lr: 0.0001
  train.schedule: constant
  train.batch: 100
  train.epochs: 50
  train.patience: 3
  train.weight_decay: 1.0e-8
  train.init_range: 0.1
  train.standardise: false
  train.guide_scale: 1
  train.label_smoothing: 0
  train.dropout: 0.5
  decode.rerank: 0
