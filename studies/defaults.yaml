# Run it with --seeds 5 -S train.seed=11. The published scores are the gLSTM paper's best for each metric.
title: emb-glstm with the default recipe
published_on: {name: Flickr8k, images: [6000, 1000, 1000], test_ids: "dcb37c9f44f9"}
rows:
  emb-glstm:
    params: {decoder: emb-glstm}
    published: {bleu4: 21.6, meteor: 20.6}
