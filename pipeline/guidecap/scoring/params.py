"""The `score` section of params.yaml."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from guidecap.base.schema import Params


def _validate_keyword(keyword: Any) -> Any:
    """Replace pydantic's errors for a union, one per member, with a single error."""
    synonyms = keyword if isinstance(keyword, list) else [keyword]
    if not synonyms or not all(isinstance(synonym, str) for synonym in synonyms):
        raise ValueError(f"{keyword!r} is neither a term nor a list of synonyms, such as [car, automobile]")
    return keyword


class ScoreParams(Params):
    keywords: list[Annotated[str | list[str], BeforeValidator(_validate_keyword)]] | None = None
