# arXiv 1602.01895, Table 2. Not measured by this project.
extends: gated-rnn
title: The memory-gated RNN paper's Flickr30k result, with its own recipe and greedy search
published_on: {name: Flickr30k as Karpathy split it, images: [29000, 1014, 1000]}
rows:
  gated:
    params: {decoders.gated-rnn.image: gated}
    published: {bleu1: 59.0, bleu2: 39.5, bleu3: 26.0, bleu4: 17.1}
