# Jia et al., Table 4. Not measured by this project.
extends: glstm-paper
title: The gLSTM paper's Flickr30k results, with its own recipe
columns: [bleu1, bleu2, bleu3, bleu4, meteor, cider]
published_on: {name: Flickr30k as Karpathy split it, images: [29000, 1014, 1000]}
params:
  bow.size: 5000
rows:
  emb-glstm, polynomial:
    params: {decoder: emb-glstm, decode.length_norm: polynomial}
    published: {bleu1: 59.8, bleu2: 41.3, bleu3: 29.3, bleu4: 19.2, meteor: 18.58}
  emb-glstm, min-hinge:
    params: {decoder: emb-glstm, decode.length_norm: min-hinge}
    published: {bleu1: 63.8, bleu2: 44.1, bleu3: 30.2, bleu4: 20.5, meteor: 18.13}
  emb-glstm, gaussian:
    params: {decoder: emb-glstm, decode.length_norm: gaussian}
    published: {bleu1: 64.6, bleu2: 44.6, bleu3: 30.5, bleu4: 20.6, meteor: 17.91}
