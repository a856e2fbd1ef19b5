"""`guidecap study`."""

from pathlib import Path
from typing import Annotated

import typer

from guidecap.base import paths
from guidecap.base.atomic import write_bytes_atomically
from guidecap.base.errors import UserError, escape_lines
from guidecap.base.progress import log_message
from guidecap.cli.options import Split, parse_assignments, validate_replaceable


def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A built-in study, or a file in studies/.")],
    assignments: Annotated[
        list[str] | None, typer.Option("--set", "-S", metavar="KEY=VALUE", help="A parameter for every row.")
    ] = None,
    seed_count: Annotated[
        int, typer.Option("--seeds", min=1, max=100, help="The number of seeds per row.")
    ] = 1,
    split: Annotated[
        Split | None, typer.Option(help="Default: val, or test for a study with published figures.")
    ] = None,
    output_file: Annotated[
        Path | None, typer.Option("--output", dir_okay=False, help="Also write the table to this file.")
    ] = None,
) -> None:
    """Run a table of experiments, and print it beside the published figures.

    The workspace is not changed. After an interruption, run it again: finished rows are cached.

    \b
    Example:
      guidecap study glstm -S dataset.path=/data/flickr8k --seeds 3
    """
    from guidecap.runs.run import Run
    from guidecap.studies import definition, execution, results

    assignments = assignments or []
    if output_file:
        if not output_file.parent.is_dir():
            raise UserError(f"{output_file} cannot be written: there is no directory {output_file.parent}")
        validate_replaceable(output_file, "a study's table", results.TABLE_PATTERN)
    project_directory = paths.find_project_directory()
    paths.validate_project_path(project_directory)
    study_file = definition.find_study_file(name, project_directory / "studies")
    study_definition = definition.load_study(study_file, project_directory / "studies")
    split_name = split.value if split else study_definition.default_split
    overrides = parse_assignments(assignments)
    experiments = execution.plan_experiments(
        study_file.stem, study_definition, overrides, seed_count, project_directory
    )

    results_by_row: dict[str, list[results.ExperimentResult]] = {label: [] for label in study_definition.rows}
    failed_rows = set()
    for number, experiment in enumerate(experiments, 1):
        log_message(f"study: {number} of {len(experiments)}, {experiment.name}")
        if execution.run_experiment(experiment, project_directory):
            result = results.ExperimentResult.read_run(Run(experiment.name), split_name)
            results_by_row[experiment.row_label].append(result)
        else:
            failed_rows.add(experiment.row_label)

    if len(failed_rows) < len(results_by_row):
        results_by_row |= {label: [] for label in failed_rows}
        # The table names the dataset, and must not reveal its path.
        public_assignments = [text for text in assignments if not text.startswith("dataset.path=")]
        table = results.format_results_table(study_definition, results_by_row, split_name, public_assignments)
        print(escape_lines(table))
        if output_file:  # checked again, since the study may have run for hours
            validate_replaceable(output_file, "a study's table", results.TABLE_PATTERN)
            write_bytes_atomically(output_file, f"{table}\n".encode())
    if failed_rows:
        raise UserError(f"These rows failed, for the reasons above: {'; '.join(sorted(failed_rows))}")
