# A stage reruns when its parameters, data or code change. DVC tracks the code through a file in data/out/code:
# a fingerprint, written by `check`, of the modules that the stage imports.
stages:
  check:
    desc: Validate params.yaml, fingerprint each stage's code, and write the decoder's requirements
    cmd: python -m stages.run check
    params: [params.yaml: null]
    deps: [pipeline, stages, decoders]
    outs:
      - data/out/code
      - data/out/requirements/checkpoint.json
      - data/out/requirements/tokenizer.json
      - data/out/requirements/image_encoder.json
      - data/out/requirements/grid_encoder.json
      - data/out/requirements/reranker.json
      - data/out/requirements/grid_side.json
      - data/out/requirements/reinforce_epochs.json
      - models.lock: {cache: false, persist: true}  # read and extended by check; commit it to git
      # Never restored, so the stage runs in each experiment's copy, and links the dataset into it.
      - data/out/dataset_access: {cache: false, persist: true}
      # A symlink to a local checkpoint, whose changes rerun the stage.
      - data/out/checkpoint_link: {cache: false, persist: true}

  dataset:
    desc: Convert any supported dataset layout into an image table and a caption table
    cmd: python -m stages.run dataset ${dataset}
    params: [dataset]
    deps:
      - data/out/code/dataset
      - ${dataset.path}
      - ${dataset.path}/${dataset.captions}  # DVC has no optional dependency; by default this equals dataset.path
      - corrections.jsonl
    outs: [data/out/images.parquet, data/out/captions.parquet, data/out/drawn]
    metrics: [metrics/dataset.json: {cache: false}]

  text:
    desc: Build the decoder's vocabulary, and encode the captions
    cmd: python -m stages.run text
    params: [text]
    deps: [data/out/code/text, data/out/captions.parquet, data/out/requirements/tokenizer.json]
    outs: [data/out/text]

  bow:
    desc: Compute the TF-IDF vector of each caption
    cmd: python -m stages.run bow
    params: [bow]
    deps: [data/out/code/bow, data/out/captions.parquet]
    outs: [data/out/bow]

  grid:
    desc: Encode each image as a grid of tokens, if the decoder requires one
    cmd: python -m stages.run grid
    meta: {distributed: true}  # runs under $GUIDECAP_LAUNCH, if that is set
    params: [features]
    deps: [
      data/out/code/grid, data/out/images.parquet, data/out/drawn, data/out/requirements/grid_encoder.json,
      data/out/requirements/grid_side.json,
    ]
    outs: [data/out/grid]

  features:
    desc: Extract the backbone features of each image
    cmd: python -m stages.run features
    meta: {distributed: true}
    params: [features]
    deps: [
      data/out/code/features, data/out/images.parquet, data/out/drawn, data/out/requirements/image_encoder.json,
      data/out/requirements/grid_encoder.json, data/out/grid,
    ]
    outs: [data/out/features.h5]

  cca:
    desc: Fit the normalized CCA space, and measure its cross-modal recall
    cmd: python -m stages.run cca
    params: [cca]
    deps: [data/out/code/cca, data/out/captions.parquet, data/out/features.h5, data/out/bow]
    outs: [data/out/cca]
    metrics: [metrics/cca.json: {cache: false}]
    plots: [metrics/correlations.csv: {cache: false, x: dim, y: correlation, title: Canonical correlations}]

  retrieve:
    desc: Retrieve each image's nearest training captions
    cmd: python -m stages.run retrieve
    params: [retrieve]
    deps: [data/out/code/retrieve, data/out/captions.parquet, data/out/bow, data/out/cca]
    outs: [data/out/retrieved.npy]

  guide:
    desc: Compute the guide vectors that the selected decoder requires
    cmd: python -m stages.run guide --decoder "${decoder}"
    params: ["decoders.${decoder}.guide"]
    deps: [
      data/out/code/guide, data/out/captions.parquet, data/out/features.h5, data/out/bow, data/out/cca,
      data/out/retrieved.npy,
    ]
    outs: [data/out/guides.npz, data/out/guider]

  train:
    desc: Train the decoder, with early stopping on val
    cmd: python -m stages.run train --decoder "${decoder}"
    meta: {distributed: true}
    params: [decoder, "decoders.${decoder}", train]
    deps: [
      data/out/code/train, data/out/features.h5, data/out/grid, data/out/text, data/out/guides.npz,
      data/out/requirements/checkpoint.json,
    ]
    outs: [data/out/trained]

  reinforce:
    desc: Fine-tune by self-critical training, unless reinforce.epochs is 0
    cmd: python -m stages.run reinforce
    params: [reinforce, train.seed, train.precision]
    deps: [
      data/out/code/reinforce, data/out/features.h5, data/out/grid, data/out/text, data/out/guides.npz,
      data/out/trained, data/out/requirements/reinforce_epochs.json,
    ]
    outs: [data/out/model]

  rerank:
    desc: Embed the val and test images with the reranking model, if one is configured
    cmd: python -m stages.run rerank
    params: [features.precision]
    deps: [
      data/out/code/rerank, data/out/images.parquet, data/out/drawn, data/out/captions.parquet,
      data/out/requirements/reranker.json,
    ]
    outs: [data/out/rerank]

  decode:
    desc: Caption the val and test images by beam search or sampling
    cmd: python -m stages.run decode
    params: [decode]
    deps: [
      data/out/code/decode, data/out/captions.parquet, data/out/features.h5, data/out/grid,
      data/out/text, data/out/guides.npz, data/out/guider, data/out/model, data/out/rerank,
    ]
    outs: [data/out/captions]

  score:
    desc: Compute BLEU, METEOR, ROUGE-L, CIDEr and keyword F1 with intervals and baselines, and calibrate the confidence
    cmd: python -m stages.run score
    params: [score, bow.language]
    deps: [
      data/out/code/score, data/out/captions.parquet, data/out/captions, data/out/model,
      data/out/features.h5, metrics/dataset.json,
    ]
    outs: [data/out/scores]
    metrics:
      - metrics/scores.json: {cache: false}
      - metrics/baselines.json: {cache: false}
      - metrics/captions.json: {cache: false}
      - metrics/train.json: {cache: false}
    plots: [metrics/lengths.csv: {cache: false}, metrics/curves.csv: {cache: false}]

  report:
    desc: Write an HTML page with the scores, the training curves and each image's caption
    cmd: python -m stages.run report
    params: [report]
    deps: [
      data/out/code/report, data/out/images.parquet, data/out/drawn, data/out/captions.parquet,
      data/out/retrieved.npy, data/out/model, data/out/captions, data/out/scores,
      metrics/scores.json, metrics/baselines.json, metrics/captions.json, metrics/train.json, metrics/curves.csv,
    ]
    outs: [data/report.html]

  export:
    desc: Export a self-contained captioner
    cmd: python -m stages.run export
    params: [export]
    deps: [
      data/out/code/export, data/out/images.parquet, data/out/captions.parquet, data/out/features.h5, data/out/grid,
      data/out/guider, data/out/model, data/out/rerank, data/out/captions, data/out/scores,
    ]
    outs: [data/captioner]

plots:
  - metrics/curves.csv: {title: Training curves, x: epoch, y: [train_loss, val_loss], y_label: loss per token}
  - metrics/lengths.csv: {title: Caption lengths on val, x: length, y: [captions, references], y_label: share}
