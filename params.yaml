# Change a value here, or for one experiment: dvc exp run -S decoder=emb-glstm
# parameters.md in the manual says more about each; `guidecap --help` gives the manual's path.

decoder: ret-glstm  # a block under `decoders`

dataset:
  path: data/demo  # a directory of images and captions; docs/data.md lists the layouts
  captions: .  # the caption file, or a directory to search, from `path`: v2.csv, ../annotations
  caption_column: null  # a table's caption column, if the headings are ambiguous
  image_column: null  # likewise its image column
  split_column: null  # and its column of train, val and test
  group_column: null  # a column such as product or patient: images with one value are drawn into one split
  context_columns: null  # columns that a pretrained decoder gets in its prompt, as in [brand, season]
  sidecars_only: false  # read only the .txt beside each image, and no other caption file
  encoding: utf-8  # of the caption files; Excel may write cp1252 or utf-16
  skip_bad_images: false  # leave out missing and corrupt images instead of stopping
  restval: false  # train on Karpathy's `restval` images too; the gLSTM paper does not
  val_share: 0.1  # of the images, where the dataset has no val split
  test_share: 0.1  # likewise for test
  seed: 0  # draws those splits, and the subset below
  max_train: null  # use at most this many training images, for a quick trial or a learning curve
  max_val: null
  max_test: null
  max_captions: null  # for each training image
  folds: null  # `guidecap crossval` sets these three: the number of folds, which replace all splits,
  fold: null  # the one that is the test split, from 1,
  folds_exclude_test: false  # and whether the usual test split is in no fold

features:
  backbone: vgg16.tv_in1k  # any pretrained timm model, or google/siglip2-base-patch16-224 (or siglip-)
  pyramid: false  # VGG only: pool3 to pool5 beside fc7; not in the papers, and better
  flip: false  # average with the mirror image: a little better, twice the work, and cannot distinguish left from right
  precision: auto  # float32, bfloat16, or auto: bfloat16 where the hardware has it

text:
  tokens: subwords  # lossless; or words, as in the papers: lower case, with no punctuation or rare words
  merges: null  # how many subwords are made from the characters; null depends on the amount of text
  distinct: true  # train once on a caption that an image has several times
  min_count: null  # a rarer word is deleted, or a rarer subword not made; null depends on the amount of text

bow:
  size: 3000  # the most frequent normalized words
  normalise: stem  # stem (Snowball), lemma (WordNet, as in the paper; needs its data) or none
  language: english  # of the captions, for stemming here and in keyword F1

cca:
  dim: 200  # of the shared space
  power: 4  # p in eq. 9: each direction is weighted by (1 + its correlation)^p
  ridge: 1.0  # added to each view's covariance, as a multiple of its mean variance
  leave_out: true  # project each training image by leave-one-out CCA; not in the paper

retrieve:
  top: 15  # training captions retrieved for an image
  exclude_own: true  # never an image's own captions; not in the paper

# model: glstm, gated_rnn, transformer, smolvlm, huggingface, or a custom model in decoders/.
# guide: none, image, embedding, retrieval or keywords.
# hidden: units, and the size of the embeddings. lr: the learning rate.
# init_range: weights start uniform within it; null for torch's own rules.
decoders:
  lstm:
    model: glstm
    guide: none
    hidden: 256
    lr: 0.002
    init_range: 0.1
  img-glstm:
    model: glstm
    guide: image
    hidden: 256
    lr: 0.002
    init_range: 0.1
  emb-glstm:
    model: glstm
    guide: embedding
    hidden: 256
    lr: 0.002
    init_range: 0.1
  ret-glstm:
    model: glstm
    guide: retrieval
    hidden: 256
    lr: 0.002
    init_range: 0.1
  gated-rnn:
    model: gated_rnn
    guide: none
    hidden: 512
    lr: 0.001
    init_range: null
    depth: 2  # layers between one step and the next
    image: gated  # or an ablation: always (no gate), first (the first step only)
  transformer:  # attends over the backbone's last map
    model: transformer
    guide: embedding
    hidden: 256
    lr: 0.003
    inner: 512  # units of each feed-forward layer
    depth: 2
    heads: 4
    grid: 7  # the most tokens along a side of that map; a larger one is pooled
  smolvlm:  # pretrained, and so the one for a small dataset; it brings its own tokenizer and vision encoder
    model: smolvlm
    guide: keywords
    backbone: google/siglip2-base-patch16-224  # computes the guide's features; null uses the checkpoint's own encoder
    lr: 0.001
    checkpoint: HuggingFaceTB/SmolVLM-256M-Instruct  # or a larger one of the family; name@revision pins it
    rank: 8  # of the LoRA adapters, which are all that is trained
    prompt: Write a short caption.
    image_size: 384  # the side of the square that the vision encoder sees; null is the checkpoint's 512, which is more accurate and twice as slow
    encoder_layers: 0  # also tune this many of the vision encoder's last layers, and its connector
  huggingface:  # any checkpoint that transformers' AutoModelForImageTextToText loads; slower than smolvlm
    model: huggingface
    guide: keywords
    backbone: google/siglip2-base-patch16-224
    lr: 0.0005
    checkpoint: HuggingFaceTB/SmolVLM-500M-Instruct  # owner/name, owner/name@revision, or a directory: ./models/mine
    rank: 8
    prompt: null  # null is "Write a short caption.", or nothing for a model without a chat template
    image_size: null  # each image is resized to this square; null is the processor's own size, or else 448

train:
  seed: 0  # for the initial weights, the order of the captions and dropout
  members: null  # more than 1 makes an ensemble, decoded together; null is 1, or 3 for a small dataset (smolvlm: 1)
  epochs: null  # at most; the best on val is kept. null is 8, or more for a small dataset (pretrained: 2, or more while val gains)
  patience: null  # epochs without a gain on val before stopping early; null is 5 in every 8 (smolvlm: 2)
  batch: null  # captions per step; null is 100, or fewer for a small dataset (smolvlm: those of 4 images)
  optimizer: adamw  # or rmsprop, as in both papers
  lr: null  # null takes the decoder's own learning rate
  schedule: null  # one-cycle, constant, or averaged, which more epochs can extend; null is one-cycle (pretrained: averaged)
  weight_decay: 0.3  # decoupled for adamw; an L2 penalty's gradient for rmsprop
  clip: 5  # each element of the gradient
  dropout: null  # on embedded inputs and before the output layer; null is 0.5 (transformer: 0.2, in its layers too)
  shared_masks: null  # one dropout mask for a word that a batch repeats, which is faster; null is true from a batch of 100
  label_smoothing: null  # the share of each target that is spread over all words; null is 0.1 (smolvlm: 0)
  init_range: null  # null takes the decoder's own
  standardise: true  # center the features and divide them by their mean standard deviation
  guide_scale: null  # the L2 norm of the guide vector; null is 10, or less for a small dataset
  precision: auto  # as features.precision; the weights are kept in float32

reinforce:  # self-critical training on CIDEr-D, after `train`; the best epoch on val is kept, or none
  epochs: null  # 0 leaves the model as it is; null is 0 (transformer: 2)
  lr: 0.0001  # Adam's, constant
  samples: 5  # sentences drawn per image
  images: 40  # per step
  temperature: 0.5  # of the samples; below 1, they are more like what search finds

decode:
  beam: 10  # 1 is greedy search
  temperature: null  # this or top_p samples a caption instead of searching; below 1 is less random
  top_p: null  # sample from the likeliest tokens that make up this share of the probability
  seed: 0  # of the sampling, together with the image
  length_norm: null  # none, polynomial, min-hinge, max-hinge or gaussian; null is gaussian (pretrained: chosen on val)
  power: 1  # m of the polynomial normalization
  rerank: null  # weight of a caption's cosine with the image, in ranking the beam again; null is 2 (pretrained: chosen on val)
  rerank_model: auto  # a SigLIP as in features.backbone, null (the decoder's guide), or auto: SigLIP for an unguided smolvlm
  proposals: null  # training captions that a pretrained decoder's keyword guide adds to the beam; null is 3, or chosen on val
  max_length: null  # tokens, after which a sentence is ended; null follows the training captions
  prefix: null  # the first words of every caption; null keeps those that start all training captions
  constrain: true  # block repetitions and endings that the training captions do not have; not in the paper

score:
  keywords: null  # the terms that keyword F1 counts, as in [dog, [car, automobile], traffic light]; null is every content word

report:
  split: val  # whose images the gallery shows; choose on val, and look at test last

export:
  bundle_backbone: false  # put its weights in the captioner too, for a machine that is offline
