"""Tiny randomly initialized checkpoints with processors, of several architectures. Nothing is downloaded."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TRAINING_TEXTS = [
    "A red ellipse. One rectangle that is green, blue or yellow.",
    "Write a short caption. Likely words: a dog runs on the grass",
]
LAYER_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT_SIZES = LAYER_SIZES | {"initializer_range": 0.2}
VISION_SIZES = TEXT_SIZES | {"image_size": 32, "patch_size": 8}
IMAGE_SIZE = {"height": 32, "width": 32}


def build_chat_template(turn_start, image, turn_end, prefix=""):
    """Return a template whose turns are `turn_start`, with ROLE replaced, their content, and `turn_end`."""
    return (
        prefix
        + "{% for message in messages %}{{ '"
        + turn_start
        + "' | replace('ROLE', message.role) }}{% for part in message.content %}"
        + "{{ part.text if part.type == 'text' else '"
        + image
        + "' }}{% endfor %}{{ '"
        + turn_end
        + "' }}{% endfor %}{% if add_generation_prompt %}{{ '"
        + turn_start.replace("ROLE", "assistant").rstrip(" ")
        + "' }}{% endif %}"
    )


def create_byte_level_tokenizer(**special_tokens):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        TRAINING_TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    return wrap_tokenizer(backend, **special_tokens)


def create_sentencepiece_tokenizer(prepend_scheme, **special_tokens):
    """Return a BPE with SentencePiece's space marker and byte fallback, which starts a text with <bos>."""
    words = sorted({f"▁{word}" for text in TRAINING_TEXTS for word in text.split() if word.isalpha()})
    pieces = sorted(
        {word[:length] for word in words for length in range(2, len(word) + 1)},
        key=lambda piece: (len(piece), piece),
    )
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    tokens = ["<pad>", "<eos>", "<bos>", *byte_tokens, "▁", *string.ascii_letters, *".,:", *pieces]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = Tokenizer(
        models.BPE(vocabulary, [(piece[:-1], piece[-1]) for piece in pieces], byte_fallback=True)
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    return wrap_tokenizer(backend, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", **special_tokens)


def create_wordpiece_tokenizer():
    words = sorted({word for text in TRAINING_TEXTS for word in text.lower().split() if word[1:].isalpha()})
    characters = [*string.ascii_lowercase, *string.digits, *".,:"]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *characters, *(f"##{part}" for part in characters), *words]
    backend = Tokenizer(models.WordPiece({token: token_id for token_id, token in enumerate(tokens)}))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return wrap_tokenizer(backend, pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]")


def wrap_tokenizer(backend, **special_tokens):
    return transformers.TokenizersBackend(tokenizer_object=backend, **special_tokens)


def get_token_config(tokenizer):
    names = ("pad_token_id", "eos_token_id", "bos_token_id")
    return {"vocab_size": len(tokenizer) + 3} | {name: getattr(tokenizer, name) for name in names}


def create_qwen_parts(patch_size):
    """Return the processor's arguments and the configuration's, which both Qwen-VL versions share."""
    names = ["vision_start", "vision_end", "image_pad", "video_pad", "im_start"]
    tokenizer = create_byte_level_tokenizer(
        eos_token="<|endoftext|>", extra_special_tokens=[f"<|{name}|>" for name in [*names, "im_end"]]
    )
    template = build_chat_template(
        r"<|im_start|>ROLE\n", "<|vision_start|><|image_pad|><|vision_end|>", r"<|im_end|>\n"
    )
    image_processor = transformers.Qwen2VLImageProcessor(
        patch_size=patch_size, size={"shortest_edge": 16**2, "longest_edge": 96**2}
    )
    id_names = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
    config = dict(
        zip(id_names, tokenizer.convert_tokens_to_ids([f"<|{name}|>" for name in names]), strict=False)
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text_config = {"num_key_value_heads": 1, "head_dim": 16, "rope_parameters": rope}
    config["text_config"] = TEXT_SIZES | get_token_config(tokenizer) | text_config
    config["vision_config"] = {
        "depth": 2,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 32,
        "patch_size": patch_size,
        "initializer_range": 0.2,
    }
    return {"image_processor": image_processor, "tokenizer": tokenizer, "chat_template": template}, config


def create_qwen2_5_vl():
    arguments, config = create_qwen_parts(patch_size=14)
    config["vision_config"]["fullatt_block_indexes"] = [1]
    processor = transformers.Qwen2_5_VLProcessor(
        **arguments, video_processor=transformers.Qwen2VLVideoProcessor()
    )
    return transformers.Qwen2_5_VLConfig(**config), processor


def create_qwen3_vl():
    arguments, config = create_qwen_parts(patch_size=16)
    config["vision_config"] |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    processor = transformers.Qwen3VLProcessor(
        **arguments, video_processor=transformers.Qwen3VLVideoProcessor()
    )
    return transformers.Qwen3VLConfig(**config), processor


def create_gemma3():
    image_tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image>"}
    tokenizer = create_sentencepiece_tokenizer(
        "never", **image_tokens, extra_special_tokens=["<start_of_turn>", "<end_of_turn>"]
    )
    template = build_chat_template(r"<start_of_turn>ROLE\n", "<start_of_image>", r"<end_of_turn>\n", "<bos>")
    image_processor = transformers.Gemma3ImageProcessor(size=IMAGE_SIZE)
    text_config = {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
        "sliding_window": 12,  # shorter than the prompt
        "layer_types": ["full_attention", "sliding_attention"],
    }
    config = transformers.Gemma3Config(
        text_config=TEXT_SIZES | get_token_config(tokenizer) | text_config,
        vision_config=VISION_SIZES,
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return config, transformers.Gemma3Processor(image_processor, tokenizer, template, image_seq_length=4)


def create_llava():
    tokenizer = create_sentencepiece_tokenizer("first", image_token="<image>")
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=build_chat_template("ROLE: ", r"<image>\n", " "),
    )
    config = transformers.LlavaConfig(
        text_config=TEXT_SIZES | get_token_config(tokenizer) | {"model_type": "llama"},
        vision_config=VISION_SIZES | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def create_blip():
    tokenizer = create_wordpiece_tokenizer()
    token_config = {"bos_token_id": len(tokenizer), "sep_token_id": 3, "eos_token_id": 3}
    text_config = TEXT_SIZES | get_token_config(tokenizer) | token_config
    config = transformers.BlipConfig(
        text_config=text_config, vision_config=VISION_SIZES, initializer_range=0.2
    )
    return config, transformers.BlipProcessor(transformers.BlipImageProcessor(size=IMAGE_SIZE), tokenizer)


def create_git():
    """GIT cannot skip its vision encoder."""
    tokenizer = create_wordpiece_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    config = transformers.GitConfig(vision_config=VISION_SIZES, **TEXT_SIZES, **get_token_config(tokenizer))
    image_processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=IMAGE_SIZE)
    return config, transformers.GitProcessor(image_processor, tokenizer)


def create_paligemma():
    """PaliGemma attends to its whole prompt in both directions."""
    tokenizer = create_sentencepiece_tokenizer("never", image_token="<image>")
    image_processor = transformers.SiglipImageProcessor(size=IMAGE_SIZE, image_seq_length=16)
    processor = transformers.PaliGemmaProcessor(image_processor, tokenizer)
    text_config = {"model_type": "gemma", "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.PaliGemmaConfig(
        text_config=TEXT_SIZES | get_token_config(tokenizer) | text_config,
        vision_config=VISION_SIZES | {"model_type": "siglip_vision_model"},
        image_token_index=tokenizer.image_token_id,
        vocab_size=len(tokenizer) + 3,
        projection_dim=32,
        hidden_size=32,
    )
    return config, processor


def create_florence2():
    """Florence-2 is an encoder-decoder."""
    tokenizer = create_byte_level_tokenizer(
        bos_token="<s>", eos_token="</s>", pad_token="<pad>", image_token="<image>"
    )
    image_processor = transformers.CLIPImageProcessor(size=IMAGE_SIZE, do_center_crop=False)
    image_processor.image_seq_length = 17
    text_config = {"model_type": "bart", "d_model": 32, "init_std": 0.2}
    for stack in "encoder", "decoder":
        text_config |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 64}
    vision_config = {"depths": [1], "patch_size": [8], "patch_stride": [8], "patch_padding": [0]}
    vision_config |= {"patch_prenorm": [False], "embed_dim": [32], "num_heads": [2], "num_groups": [2]}
    config = transformers.Florence2Config(
        text_config=text_config
        | get_token_config(tokenizer)
        | {"decoder_start_token_id": tokenizer.eos_token_id},
        vision_config=vision_config | {"projection_dim": 32, "window_size": 2},
        image_token_id=tokenizer.image_token_id,
    )
    return config, transformers.Florence2Processor(image_processor, tokenizer)


FAMILIES = {
    "qwen2_5_vl": create_qwen2_5_vl,
    "qwen3_vl": create_qwen3_vl,
    "gemma3": create_gemma3,
    "llava": create_llava,
    "blip": create_blip,
    "git": create_git,
    "paligemma": create_paligemma,
    "florence2": create_florence2,
}


@torch.no_grad()
def save_checkpoint(family, directory, seed=0, dtype=torch.float32):
    config, processor = FAMILIES[family]()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            if parameter.dim() > 1:  # some projections start at zero, and would hide the image
                parameter.normal_(std=0.2)
    model.to(dtype).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory
