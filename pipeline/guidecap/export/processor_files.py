"""Write what the peft and transformers formats share: the processor, the guide and the search."""

from pathlib import Path
from typing import Any

from guidecap.export.guide_files import write_guide
from guidecap.export.script_files import describe_resizing, describe_search, write_script
from guidecap.export.smolvlm_tile import build_tile_processor, resolve_tile
from guidecap.export.source import ExportSource
from guidecap.pretrained.loading import silence_transformers
from guidecap.pretrained.remote_code import is_code_trusted
from guidecap.pretrained.tokenizer import ChatTokenizer
from guidecap.text.corpus import END
from guidecap.text.sequences import REPEAT_NGRAM_LENGTH

PROMPT_PLACEHOLDER = "PROMPT_PLACEHOLDER"


def write_processor_files(directory: Path, source: ExportSource, extra_config: dict[str, Any]) -> None:
    """`extra_config` is added to the script's configuration."""
    describe_inputs = _describe_smolvlm_inputs if source.is_smolvlm else _describe_huggingface_inputs
    with silence_transformers():
        processor, config = describe_inputs(source)
        processor.save_pretrained(directory)
        _build_generation_config(source, config["token_ids"], processor.tokenizer).save_pretrained(directory)
    config["processor_class"] = type(processor).__name__
    config["guide"] = write_guide(directory, source)
    write_script(directory, "caption_transformers.py", source, config | extra_config)


def _describe_smolvlm_inputs(source: ExportSource) -> tuple[Any, dict[str, Any]]:
    params: Any = source.model.architecture.params
    tokenizer = ChatTokenizer(source.checkpoint)
    preprocessing, token_count = resolve_tile(source)
    processor = build_tile_processor(tokenizer, preprocessing, token_count)
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": PROMPT_PLACEHOLDER}]}
    ]
    return processor, {
        "trust_remote_code": False,
        "image": describe_resizing(preprocessing),
        "processor_resizes": True,
        "has_chat_template": True,
        "prompt_affixes": processor.apply_chat_template(messages, add_generation_prompt=True).split(
            PROMPT_PLACEHOLDER
        ),
        "instruction": params.prompt,
        "insertion_end": "",
        "token_ids": tokenizer.checkpoint_token_ids,
    }


def _describe_huggingface_inputs(source: ExportSource) -> tuple[Any, dict[str, Any]]:
    decoder: Any = source.model.members[0]
    chat_processor = decoder.chat_processor
    template = chat_processor.format_prompt(PROMPT_PLACEHOLDER)
    return chat_processor.processor, {
        "trust_remote_code": is_code_trusted(source.checkpoint.download_metadata()),
        "image": {"size": [chat_processor.image_size] * 2, "interpolation": chat_processor.resampling.name},
        "processor_resizes": False,
        "has_chat_template": chat_processor.has_chat_template,
        "prompt_affixes": template.split(PROMPT_PLACEHOLDER),
        "instruction": decoder.template.instruction,
        "insertion_end": decoder.template.insertion_end,
        "token_ids": chat_processor.tokenizer.checkpoint_token_ids,
    }


def _build_generation_config(source: ExportSource, token_ids: list[int], tokenizer: Any) -> Any:
    """Return the part of guidecap's greedy search that `generate` can express.

    `token_ids` has the checkpoint's id of each token of the caption vocabulary.
    """
    from transformers import GenerationConfig

    search = describe_search(source)
    # transformers also bans the prompt's n-grams, which a model that was trained with context copies.
    blocks_repeats = search["constraints"] and not source.model.vocabulary.context_columns
    return GenerationConfig(
        do_sample=False,
        max_new_tokens=search["max_length"],
        eos_token_id=token_ids[END],
        pad_token_id=token_ids[END],
        begin_suppress_tokens=[token_ids[END]],
        suppress_tokens=sorted(set(tokenizer.get_vocab().values()) - set(token_ids)),
        no_repeat_ngram_size=REPEAT_NGRAM_LENGTH if blocks_repeats else 0,
    )
