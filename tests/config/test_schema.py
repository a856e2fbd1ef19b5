"""Validation errors of params.yaml, and the consistency of pyproject.toml and dvc.yaml."""

import re
import tomllib

import pytest

from guidecap.base.errors import UserError
from guidecap.base.files import read_yaml
from tests.defaults import REPOSITORY_ROOT, load_config


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        (
            "decoder",
            "emb-lstm",
            '"emb-lstm" is unknown. Choose lstm, img-glstm, emb-glstm, ret-glstm, gated-rnn, transformer, ',
        ),
        ("decode.length_norm", "gauss", "Choose none, polynomial, min-hinge, max-hinge or gaussian."),
        ("decode.beam", 0, "decode.beam is 0, but it should be greater than or equal to 1."),
        ("train.epochs", True, "train.epochs is True, but it should be a valid integer."),
        ("train.lr", float("nan"), "train.lr is nan, but it should be a finite number."),
        ("train.epoch", 3, "train.epoch is not a parameter (did you mean epochs?). Choose seed, "),
        ("trian", {}, "trian is not a parameter (did you mean train?)"),
        ("cca", {"dim": 3}, "cca.ridge is missing."),
        ("cca", 3, "cca should hold named parameters, not 3."),
        ("decoders.transformer.heads", 3, "hidden is 256, but it should be a multiple of heads, 3."),
        ("decoders.smolvlm.checkpoint", "my model", "Write owner/name, owner/name@revision, or the path"),
        ("decoders.lstm.depth", 2, "decoders.lstm.depth is not a parameter"),
        (
            "decoders.lstm.model",
            "gru",
            'decoders.lstm.model "gru" is unknown. Choose gated_rnn, glstm, huggingface, smolvlm or',
        ),
        ("decoders.gated-rnn.image", "never", 'decoders.gated-rnn.image "never" is unknown. Choose gated, '),
    ],
)
def test_invalid_parameter_error_names_key_and_valid_values(key, value, expected_message):
    with pytest.raises(UserError) as error:
        load_config({key: value})
    assert str(error.value).startswith("params.yaml: ")
    assert expected_message in str(error.value)


def test_all_invalid_parameters_are_reported_together():
    with pytest.raises(UserError) as error:
        load_config(
            {"cca.dim": -1, "train.optimizer": "sgd", "bow.normalise": "lemma", "bow.language": "dutch"}
        )
    assert len(str(error.value).splitlines()) == 3


def test_minimum_dependency_versions_match_tested_versions():
    constraints = (REPOSITORY_ROOT / "constraints.txt").read_text().lower().replace("_", "-")
    tested_versions = dict(line.split("==") for line in constraints.splitlines() if "==" in line)
    pyproject = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    for requirement in pyproject["project"]["dependencies"]:
        name, min_version = re.match(r"([\w.-]+)[>=]=([\d.]+)", requirement).groups()
        assert tested_versions[name].split(".")[:2] == min_version.split(".")[:2], name


def test_no_stage_depends_on_a_path_inside_an_output_directory():
    """`dvc exp run` fails on such a dependency if the stages are restored from the run cache and dvc.lock
    is from another machine. The first stage's directory is exempt: DVC indexes the lock after that stage."""
    _, *stages = read_yaml(REPOSITORY_ROOT / "dvc.yaml")["stages"].values()
    output_prefixes = tuple(f"{output}/" for stage in stages for output in stage["outs"])
    dependencies = [dependency for stage in stages for dependency in stage["deps"]]
    assert not [dependency for dependency in dependencies if dependency.startswith(output_prefixes)]
