"""`guidecap crossval`."""

from typing import Annotated

import typer

from guidecap.base import paths
from guidecap.base.progress import log_message
from guidecap.cli.options import parse_assignments


def crossval(
    fold_count: Annotated[int, typer.Option("--folds", min=2, max=100, help="The number of folds.")] = 5,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", "-S", metavar="KEY=VALUE", help="A parameter for every fold.")
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", "-n", help="The result's name, for `guidecap compare`.")
    ] = None,
    seed_count: Annotated[
        int, typer.Option("--seeds", min=1, max=100, help="The number of trainings per fold.")
    ] = 1,
    exclude_test: Annotated[
        bool, typer.Option("--exclude-test", help="Keep the test split out of every fold.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Replace a result of this name that has other parameters.")
    ] = False,
) -> None:
    """Give every image a caption from a model that never saw it, and score them all.

    The workspace is not changed. After an interruption, run it again: finished stages are cached.

    \b
    Example:
      guidecap crossval --name before
      guidecap crossval --name after -S decoder=emb-glstm
      guidecap compare before after
    """
    project_directory = paths.find_project_directory()
    paths.validate_project_path(project_directory)
    overrides = parse_assignments(assignments or [])

    from guidecap.studies.crossval import plan_cross_validation, run_cross_validation, validate_replacement
    from guidecap.studies.crossval_outputs import REPORT_FILE_NAME, PooledScores, save_record

    plan = plan_cross_validation(
        project_directory,
        overrides,
        name=name,
        fold_count=fold_count,
        seed_count=seed_count,
        exclude_test=exclude_test,
    )
    if not force:
        validate_replacement(plan)
    record = run_cross_validation(plan)
    save_record(record, plan.result_directory)
    scores = PooledScores(record)
    scores.write_tables(plan.result_directory)
    print(scores.format_summary())
    scores.write_report(plan.result_directory, project_directory)
    log_message(
        f"Open {paths.CROSSVAL / plan.name / REPORT_FILE_NAME} in a browser, "
        f"or pass {plan.name} to `guidecap compare`."
    )
