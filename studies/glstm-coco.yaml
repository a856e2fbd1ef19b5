# Jia et al., Table 5. Not measured by this project.
extends: glstm-paper
title: The gLSTM paper's COCO results, with its own recipe
columns: [bleu1, bleu2, bleu3, bleu4, meteor, cider]
published_on: {name: COCO as Karpathy split it, images: [82783, 5000, 5000]}
params:
  dataset.restval: false
  bow.size: 5000
  cca.dim: 500
  decoders.emb-glstm.hidden: 512
  train.lr: 0.0004
rows:
  emb-glstm, polynomial:
    params: {decoder: emb-glstm, decode.length_norm: polynomial}
    published: {bleu1: 63.8, bleu2: 46.3, bleu3: 33.6, bleu4: 24.8, meteor: 23.33, cider: 79.03}
  emb-glstm, min-hinge:
    params: {decoder: emb-glstm, decode.length_norm: min-hinge}
    published: {bleu1: 66.3, bleu2: 48.5, bleu3: 35.4, bleu4: 26.2, meteor: 22.95, cider: 81.26}
  emb-glstm, gaussian:
    params: {decoder: emb-glstm, decode.length_norm: gaussian}
    published: {bleu1: 67.0, bleu2: 49.1, bleu3: 35.8, bleu4: 26.4, meteor: 22.74, cider: 81.25}
