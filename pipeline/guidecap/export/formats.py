"""The writer of each format, and the captioners that it supports."""

from guidecap.base.errors import UserError
from guidecap.captioner.bundle import Bundle
from guidecap.export.decoder_graphs import find_member_class
from guidecap.export.guide_files import needs_onnx_guide
from guidecap.export.onnx_files import require_onnx_extra
from guidecap.export.onnx_format import write_onnx
from guidecap.export.peft_format import write_peft
from guidecap.export.source import StoredCaptioner
from guidecap.export.transformers_format import write_transformers

WRITERS = {"peft": write_peft, "transformers": write_transformers, "onnx": write_onnx}


def validate_format(format_name: str, captioner: StoredCaptioner, bundle: Bundle) -> None:
    """Raise `UserError` if `format_name` cannot represent `bundle`, which was loaded from `captioner`."""
    model = bundle.model
    architecture = model.architecture
    decoder_name = f'decoder "{model.name}"'
    is_pretrained = architecture.checkpoint is not None
    if architecture.source and (is_pretrained or not find_member_class(model.members[0])):
        raise UserError(
            f"No format can represent the {decoder_name}, which is custom code",
            hint="Of custom decoders, --format onnx supports those that keep RecurrentDecoder's `step`.",
        )
    if is_pretrained and len(model.members) > 1:
        raise UserError(
            f"The {decoder_name} is an ensemble of {len(model.members)} adapters, "
            "and an export holds one model",
            hint="Train it with train.members=1.",
        )
    if format_name == "onnx":
        if is_pretrained and architecture.params.model != "smolvlm":
            raise UserError(
                f"--format onnx does not support `model: {architecture.params.model}`",
                hint="Use --format transformers or peft.",
            )
        require_onnx_extra("--format onnx")
    elif not is_pretrained:
        raise UserError(
            f"--format {format_name} needs a tuned checkpoint. The {decoder_name} is trained from scratch",
            hint="Use --format onnx.",
        )
    elif bundle.guide.kind == "embedding":
        raise UserError(
            f"--format {format_name} cannot carry `guide: embedding`, whose vector is not text",
            hint="Train with `guide: keywords`, or for smolvlm use --format onnx.",
        )
    elif needs_onnx_guide(captioner, bundle.guide):
        require_onnx_extra("Exporting this captioner's guide")
