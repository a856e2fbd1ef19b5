# The rows of gated-rnn, with the default training parameters and the paper's tokenizer and search.
title: The memory-gated RNN and its ablations, with the default recipe and greedy search
columns: [bleu1, bleu2, bleu3, bleu4, meteor, cider]
published_on: {name: Flickr8k, images: [6000, 1000, 1000], test_ids: "dcb37c9f44f9"}
params:
  decoder: gated-rnn
  text: {tokens: words, distinct: false}
  train.shared_masks: false
  decode: {beam: 1, constrain: false, max_length: 24}
rows:
  gated:
    params: {decoders.gated-rnn.image: gated}
    published: {bleu1: 58.3, bleu2: 39.7, bleu3: 25.7, bleu4: 16.6}
  image always, no gate:
    params: {decoders.gated-rnn.image: always}
  image at the first step only:
    params: {decoders.gated-rnn.image: first}
