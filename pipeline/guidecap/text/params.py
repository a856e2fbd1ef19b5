"""The `text` and `bow` sections of params.yaml."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from guidecap.base.schema import Params

Language = Literal[
    "arabic", "danish", "dutch", "english", "finnish", "french", "german", "hungarian",
    "italian", "norwegian", "portuguese", "romanian", "russian", "spanish", "swedish",
]  # fmt: skip


class TextParams(Params):
    tokens: Literal["subwords", "words"] = "words"
    merges: PositiveInt | None = None
    distinct: bool = False
    min_count: PositiveInt | None


class BowParams(Params):
    size: PositiveInt
    normalise: Literal["stem", "lemma", "none"]
    language: Language

    @model_validator(mode="after")
    def _validate_lemma_language(self) -> Self:
        if self.normalise == "lemma" and self.language != "english":
            raise ValueError(f"WordNet has no lemmas for {self.language}; set bow.normalise to stem or none")
        return self
