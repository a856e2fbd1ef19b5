# arXiv 1602.01895, Table 1. The paper reports no scores for the two ablations, and names no BLEU
# implementation, so its scores may differ from coco-caption's. It also omits the learning rate: gLSTM's 1e-4
# scores much higher on val than NeuralTalk's default of 1e-3.
extends: glstm-paper
title: The memory-gated RNN paper's Table 1, with its own recipe and greedy search
columns: [bleu1, bleu2, bleu3, bleu4, meteor, cider]
params:
  decoder: gated-rnn
  bow.normalise: stem  # this decoder has no guide, so WordNet lemmatization is unnecessary
  decode.beam: 1
rows:
  gated:
    params: {decoders.gated-rnn.image: gated}
    published: {bleu1: 58.3, bleu2: 39.7, bleu3: 25.7, bleu4: 16.6}
  image always, no gate:
    params: {decoders.gated-rnn.image: always}
  image at the first step only:
    params: {decoders.gated-rnn.image: first}
