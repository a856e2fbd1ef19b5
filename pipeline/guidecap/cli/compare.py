"""`guidecap compare`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from guidecap.base import paths
from guidecap.base.errors import UserError
from guidecap.cli.options import Split
from guidecap.cli.outputs import AllowStale, AsJson, HtmlFile, validate_html_file, write_comparison

if TYPE_CHECKING:
    from guidecap.runs.crossval import CrossValidation
    from guidecap.runs.experiments import Experiment
    from guidecap.runs.run import Run


def compare(
    run_names: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN...", help="Commits, experiments, cross-validations, or workspace."),
    ] = None,
    include_all: Annotated[bool, typer.Option("--all", help="Also rank this commit's experiments.")] = False,
    split: Annotated[Split, typer.Option(help="Choose models on val; keep test for the end.")] = Split.val,
    example_count: Annotated[
        int, typer.Option("--show", min=0, help="For two runs, the number of most changed images to list.")
    ] = 3,
    as_json: AsJson = False,
    html_file: HtmlFile = None,
    allow_stale: AllowStale = False,
) -> None:
    """Test whether the second run scores better than the first, or rank several runs.

    Runs on different data are compared on the images that all held out, with the last run's references.

    \b
    Examples:
      guidecap compare before after --split test --html comparison.html
      guidecap compare --all
    """
    run_names = run_names or []
    if len(run_names) < 2 and not include_all:
        raise typer.BadParameter("name two or more, or add --all.", param_hint="RUN")
    validate_html_file(html_file)

    from guidecap.evaluation.image_matching import iter_image_files
    from guidecap.evaluation.leaderboard import build_leaderboard
    from guidecap.evaluation.run_comparison import compare_runs
    from guidecap.evaluation.scored_run import ScoredRun
    from guidecap.runs.staleness import check_freshness

    runs, failed_experiments = _resolve_runs(run_names, include_all)
    if len(run_names) == 2 and not include_all:
        if failed_experiments:
            raise UserError(f"{failed_experiments[0].name} failed, and has no scores")
        warnings = [warning for run in runs for warning in check_freshness(run, "score", allow_stale)]
        comparison = compare_runs([ScoredRun.read_run(run, split.value) for run in runs], split.value)
        comparison = replace(comparison, warnings=warnings)
    else:
        comparison = build_leaderboard(runs, failed_experiments, split.value, allow_stale)
    write_comparison(comparison, iter_image_files(runs[::-1]), as_json, html_file, example_count)


def _resolve_runs(
    run_names: list[str], include_all: bool
) -> tuple[list[Run | CrossValidation], list[Experiment]]:
    """Return the runs and the failed experiments. Named runs come last, so they supply the references."""
    from guidecap.runs.crossval import find_cross_validation, is_fold_experiment
    from guidecap.runs.experiments import list_experiments
    from guidecap.runs.run import Run

    project_directory = paths.find_project_directory()
    experiments = {
        experiment.name: experiment
        for experiment in list_experiments(project_directory)
        if experiment.name in run_names or not is_fold_experiment(experiment.name)
    }
    if include_all and not experiments:
        raise UserError(
            "This commit has no experiments", hint="Create some with `dvc exp run`, or name the runs."
        )
    runs: list[Run | CrossValidation] = []
    failed_experiments = []
    for name, experiment in experiments.items():
        if not include_all or name in run_names:
            continue
        if experiment.has_failed:
            failed_experiments.append(experiment)
        else:
            runs.append(Run(name, revision=experiment.revision))
    for name in run_names:
        cross_validation = find_cross_validation(name, project_directory)
        try:
            runs.append(Run(name))
        except UserError:
            if cross_validation:
                runs.append(cross_validation)
            elif name in experiments and experiments[name].has_failed:
                failed_experiments.append(experiments[name])
            else:
                raise
        else:
            if cross_validation:
                raise UserError(
                    f'"{name}" is both a cross-validation and a commit or experiment',
                    hint=f"Write {paths.CROSSVAL / name} for the first, or the commit hash for the second.",
                )
    return runs, failed_experiments
