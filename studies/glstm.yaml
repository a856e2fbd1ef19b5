# Jia, Gavves, Fernando and Tuytelaars (2015), Tables 1 to 3. The first five rows are Tables 1 and 2.
# Five models are trained; the other rows only decode.
title: The gLSTM paper's Tables 1 to 3, with the default recipe
columns: [bleu1, bleu2, bleu3, bleu4, meteor, cider, length_mean, length_sd]
published_on: {name: Flickr8k, images: [6000, 1000, 1000], test_ids: "dcb37c9f44f9"}
params:  # the paper's tokenizer and search
  text: {tokens: words, distinct: false}
  train.shared_masks: false
  decode: {constrain: false, max_length: 24}
rows:
  lstm, none:
    params: {decoder: lstm, decode.length_norm: none}
    published: {bleu1: 59.6, bleu2: 40.4, bleu3: 26.1, bleu4: 17.0, meteor: 17.45, length_mean: 8.75, length_sd: 2.44}
  lstm, polynomial:
    params: {decoder: lstm, decode.length_norm: polynomial}
    published: {bleu1: 57.8, bleu2: 39.2, bleu3: 26.0, bleu4: 17.6, meteor: 18.86, length_mean: 11.07, length_sd: 2.62}
  lstm, min-hinge:
    params: {decoder: lstm, decode.length_norm: min-hinge}
    published: {bleu1: 60.4, bleu2: 41.4, bleu3: 27.6, bleu4: 18.6, meteor: 18.53, length_mean: 9.64, length_sd: 1.92}
  lstm, max-hinge:
    params: {decoder: lstm, decode.length_norm: max-hinge}
    published: {bleu1: 57.6, bleu2: 38.8, bleu3: 25.2, bleu4: 16.7, meteor: 17.65, length_mean: 9.55, length_sd: 1.69}
  lstm, gaussian:
    params: {decoder: lstm, decode.length_norm: gaussian}
    published: {bleu1: 60.7, bleu2: 41.7, bleu3: 27.8, bleu4: 18.6, meteor: 18.35, length_mean: 9.57, length_sd: 3.30}
  lstm 512, none:
    params: {decoder: lstm, decoders.lstm.hidden: 512, decode.length_norm: none}
    published: {bleu1: 61.0, bleu2: 42.4, bleu3: 28.6, bleu4: 18.9, meteor: 18.21}
  lstm 512, polynomial:
    params: {decoder: lstm, decoders.lstm.hidden: 512, decode.length_norm: polynomial}
    published: {bleu1: 58.2, bleu2: 40.2, bleu3: 27.1, bleu4: 18.1, meteor: 19.83}
  lstm 512, min-hinge:
    params: {decoder: lstm, decoders.lstm.hidden: 512, decode.length_norm: min-hinge}
    published: {bleu1: 61.3, bleu2: 42.9, bleu3: 29.2, bleu4: 19.6, meteor: 19.13}
  lstm 512, gaussian:
    params: {decoder: lstm, decoders.lstm.hidden: 512, decode.length_norm: gaussian}
    published: {bleu1: 61.3, bleu2: 42.8, bleu3: 29.1, bleu4: 19.5, meteor: 19.07}
  ret-glstm, none:
    params: {decoder: ret-glstm, decode.length_norm: none}
    published: {bleu1: 63.4, bleu2: 43.7, bleu3: 29.2, bleu4: 19.3, meteor: 18.54}
  ret-glstm, polynomial:
    params: {decoder: ret-glstm, decode.length_norm: polynomial}
    published: {bleu1: 58.8, bleu2: 40.4, bleu3: 27.5, bleu4: 18.6, meteor: 19.86}
  ret-glstm, min-hinge:
    params: {decoder: ret-glstm, decode.length_norm: min-hinge}
    published: {bleu1: 63.0, bleu2: 43.8, bleu3: 29.9, bleu4: 20.2, meteor: 19.46}
  ret-glstm, gaussian:
    params: {decoder: ret-glstm, decode.length_norm: gaussian}
    published: {bleu1: 63.5, bleu2: 44.2, bleu3: 30.2, bleu4: 20.6, meteor: 19.38}
  emb-glstm, none:
    params: {decoder: emb-glstm, decode.length_norm: none}
    published: {bleu1: 63.7, bleu2: 44.7, bleu3: 30.2, bleu4: 20.2, meteor: 19.10}
  emb-glstm, polynomial:
    params: {decoder: emb-glstm, decode.length_norm: polynomial}
    published: {bleu1: 61.0, bleu2: 43.0, bleu3: 29.6, bleu4: 20.1, meteor: 20.60}
  emb-glstm, min-hinge:
    params: {decoder: emb-glstm, decode.length_norm: min-hinge}
    published: {bleu1: 64.3, bleu2: 45.7, bleu3: 31.6, bleu4: 21.5, meteor: 20.28}
  emb-glstm, gaussian:
    params: {decoder: emb-glstm, decode.length_norm: gaussian}
    published: {bleu1: 64.7, bleu2: 45.9, bleu3: 31.8, bleu4: 21.6, meteor: 20.19}
  img-glstm, none:
    params: {decoder: img-glstm, decode.length_norm: none}
    published: {bleu1: 61.5, bleu2: 42.5, bleu3: 27.2, bleu4: 16.7, meteor: 17.10}
  img-glstm, polynomial:
    params: {decoder: img-glstm, decode.length_norm: polynomial}
    published: {bleu1: 55.7, bleu2: 38.1, bleu3: 24.9, bleu4: 15.8, meteor: 17.69}
  img-glstm, min-hinge:
    params: {decoder: img-glstm, decode.length_norm: min-hinge}
    published: {bleu1: 60.4, bleu2: 41.9, bleu3: 27.6, bleu4: 17.7, meteor: 17.76}
  img-glstm, gaussian:
    params: {decoder: img-glstm, decode.length_norm: gaussian}
    published: {bleu1: 60.1, bleu2: 41.4, bleu3: 27.2, bleu4: 17.3, meteor: 17.69}
