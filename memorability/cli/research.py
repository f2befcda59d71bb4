"""The `extract`, `train`, `evaluate`, `convert` and `weights` commands."""

__lazy_modules__ = [
    "memorability_trainer.evaluation",
    "memorability_trainer.build",
    "memorability_trainer.bundles.model_card",
    "memorability_trainer.data.readers.directory",
    "memorability_trainer.data.readers.organizer_features",
    "memorability_trainer.evaluation.html_report",
    "memorability_trainer.metrics.tables",
    "memorability_trainer.evaluation.comparison",
    "memorability_trainer.bundles.sklearn_import",
]

from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from memorability.cli.commands import StrictTyper
from memorability.cli.flags import (
    EXTRACTION_SETTINGS,
    CaptionsOption,
    InputPathsArgument,
    JsonOption,
    ScorePathsOption,
    add_setting_options,
)
from memorability.cli.output import print_errors_and_warnings, print_table
from memorability.local.extraction import parse_feature_names, run_extraction
from memorability.local.output_files import (
    validate_output_path,
    validate_output_paths,
    validate_run_file_names,
    write_scores,
    write_text,
)
from memorability_core.bundles import BundleFiles
from memorability_core.errors import ErrorCode, MemorabilityError
from memorability_core.extras import require_extra
from memorability_core.feature_specs import ORGANIZER_FEATURE_VERSION, FeatureSpec, is_backbone
from memorability_core.features import MAIN_PART
from memorability_core.progress_bar import replace_control_characters, stderr
from memorability_core.results import TARGETS
from memorability_core.settings import Settings
from memorability_scorer.bundle import load_bundle
from memorability_trainer.build import build_bundle, load_recipe
from memorability_trainer.bundles.model_card import describe_gain
from memorability_trainer.bundles.sklearn_import import convert_pipelines, measure_part_dimension
from memorability_trainer.data.readers.directory import list_dataset_text_files
from memorability_trainer.data.readers.organizer_features import ORGANIZER_FEATURE_DIMENSIONS
from memorability_trainer.evaluation import evaluator
from memorability_trainer.evaluation.comparison import compare_evaluations
from memorability_trainer.evaluation.html_report import render_evaluation
from memorability_trainer.metrics.tables import METRIC_COLUMNS, format_metric_row
from memorability_worker.extractors import list_built_in_extractor_names
from memorability_worker.local import LocalWorker
from memorability_worker.weights.downloads import WEIGHTS_SOURCES, PretrainedWeights
from memorability_worker.weights.hub_snapshots import fetch_snapshot

commands = StrictTyper()
weights_commands = StrictTyper(help="List and download the extractors' weights.", no_args_is_help=True)
commands.add_typer(weights_commands, name="weights")

DatasetOption = Annotated[
    Path, typer.Option(help="A directory of labels, captions and videos, or one label file in it.")
]
BundleDirectoryOption = Annotated[Path, typer.Option(help="Output directory for the bundle.")]


@commands.command("extract")
@add_setting_options(*EXTRACTION_SETTINGS)
def extract_features(
    settings: Settings,
    features: Annotated[
        str,
        typer.Option(help=f"Comma-separated: {', '.join(list_built_in_extractor_names())}, or OWNER/MODEL."),
    ],
    paths: InputPathsArgument = None,
    captions: CaptionsOption = None,
    out: Annotated[
        Path | None, typer.Option(help="Also export an .npz file with `names` and one row per input.")
    ] = None,
) -> None:
    """Extract features into the feature store. Stored features are not recomputed."""
    with LocalWorker(settings) as worker:
        table = run_extraction(worker, paths or [], features, captions, out, keep_rows=bool(out))
    print_errors_and_warnings(table.failures)
    if table.failures:
        raise typer.Exit(1)


@commands.command("train")
@add_setting_options(*EXTRACTION_SETTINGS)
def train_model(
    settings: Settings,
    recipe: Annotated[str, typer.Argument(help="A TOML file, or a name in models/recipes.")],
    data: DatasetOption,
    out: BundleDirectoryOption,
    start: Annotated[
        str | None, typer.Option(help="Base bundle to stack on: default, fast, or a bundle's path.")
    ] = None,
    separate_targets: Annotated[
        bool,
        typer.Option(
            "--separate-targets",
            help="Train each target on its own labels only, as in MediaEval's required runs.",
        ),
    ] = False,
    organiser_features: Annotated[
        bool,
        typer.Option(
            "--organiser-features", help="Read the organisers' feature files instead of extracting."
        ),
    ] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="Overrides the recipe's random seed.")] = None,
    left_out: Annotated[
        Path | None, typer.Option(help="Write each excluded label and the reason to this text file.")
    ] = None,
) -> None:
    """Cross-validate a recipe, train it on the whole dataset, and write a bundle with its model card."""
    require_extra("train")
    parsed_recipe = load_recipe(recipe, start=start, seed=seed, separate_targets=separate_targets or None)
    if left_out:
        validate_output_path(left_out, (".txt",), list_dataset_text_files(data) if data.exists() else [])
    with LocalWorker(settings) as worker:
        training = build_bundle(parsed_recipe, data, out, worker, organiser_features)
    if left_out:
        write_text(left_out, "".join(f"{replace_control_characters(line)}\n" for line in training.left_out))
    print_table(
        ["set", *METRIC_COLUMNS], [[metric.set, *format_metric_row(metric)] for metric in training.metrics]
    )
    for gain in training.gains:
        print(replace_control_characters(describe_gain(gain, parsed_recipe)))
    stderr.print(f"Wrote {out}")


@commands.command("evaluate")
@add_setting_options(*EXTRACTION_SETTINGS)
def evaluate_models(
    settings: Settings,
    bundles: Annotated[list[str], typer.Argument(help="default, fast, or a bundle's path. One or more.")],
    data: DatasetOption,
    json: JsonOption = False,
    report: Annotated[Path | None, typer.Option(help="Write an HTML report with plots.")] = None,
    out: ScorePathsOption = None,
) -> None:
    """Evaluate bundles on labeled data: Spearman, Pearson, MSE and the paired differences between bundles."""
    if out and len(bundles) > 1:
        raise MemorabilityError(
            ErrorCode.INVALID_REQUEST, f"--out requires exactly one bundle, got {len(bundles)}."
        )
    require_extra("train")
    all_bundle_files = [BundleFiles.from_name_or_path(name) for name in bundles]
    bundle_paths = [path for bundle_files in all_bundle_files for path in bundle_files.paths]
    input_paths = [*bundle_paths, *list_dataset_text_files(data)] if data.exists() else []
    validate_output_paths(input_paths, out or [], report)
    test_set = evaluator.read_test_set(data, require_labels=not out)
    with LocalWorker(settings) as worker:
        evaluations = [
            evaluator.evaluate_bundle(load_bundle(bundle_files), test_set, worker)
            for bundle_files in all_bundle_files
        ]
    paired_evaluation = compare_evaluations(evaluations) if len(evaluations) > 1 else None
    if json:
        print(dumps((paired_evaluation or evaluations[0]).to_dict()))
    for evaluation in paired_evaluation.evaluations if paired_evaluation else evaluations:
        if not json:
            print(f"{replace_control_characters(evaluation.model)}:\n" if paired_evaluation else "", end="")
            print_table(*evaluation.to_table())
        if leakage_warning := evaluation.get_leakage_warning():
            stderr.print(replace_control_characters(f"{evaluation.model}: {leakage_warning}"))
    if paired_evaluation and not json:
        print("Paired differences:")
        print_table(*paired_evaluation.to_table())
    if paired_evaluation and (leakage_warning := paired_evaluation.get_leakage_warning()):
        stderr.print(leakage_warning)
    results = evaluations[0].build_results() if out else []
    validate_run_file_names(out or [], (result.video for result in results))
    for path in out or []:
        write_scores(path, results)
    if report:
        write_text(report, render_evaluation(paired_evaluation or evaluations[0]))


@commands.command("convert")
@add_setting_options(*EXTRACTION_SETTINGS)
def convert_sklearn_model(
    settings: Settings,
    features: Annotated[str, typer.Option(help="The pipeline's input keys in the exported .npz, in order.")],
    out: BundleDirectoryOption,
    short_term: Annotated[Path | None, typer.Option(help="The short-term pipeline's joblib file.")] = None,
    long_term: Annotated[Path | None, typer.Option(help="The long-term pipeline's joblib file.")] = None,
    organiser_features: Annotated[
        bool,
        typer.Option(
            "--organiser-features", help="The pipeline was trained on the organisers' feature files."
        ),
    ] = False,
) -> None:
    """Convert a scikit-learn SVR pipeline to a bundle. The file is unpickled, so use only trusted files."""
    pipelines = {target: path for target, path in zip(TARGETS, (short_term, long_term), strict=True) if path}
    if not pipelines:
        raise MemorabilityError(
            ErrorCode.INVALID_REQUEST, "Specify --short-term FILE, --long-term FILE or both."
        )
    require_extra("train")
    feature_parts = []
    with LocalWorker(settings) as worker:
        for name, _, part in (key.partition(":") for key in parse_feature_names(features)):
            part = part or MAIN_PART
            if organiser_features and name in ORGANIZER_FEATURE_DIMENSIONS:
                spec = FeatureSpec(name=name, version=ORGANIZER_FEATURE_VERSION)
                feature_parts.append((spec, part, ORGANIZER_FEATURE_DIMENSIONS[name]))
            else:
                extractor = worker.pipeline.extractors.get_by_name(name)
                feature_parts.append((extractor.spec, part, measure_part_dimension(extractor, part)))
    convert_pipelines(pipelines, feature_parts, out)
    stderr.print(f"Wrote {out}")


@weights_commands.command("list")
@add_setting_options("cache_dir", "checkpoint")
def list_weights(settings: Settings) -> None:
    """List each extractor's weights with their local path or, if not downloaded, their URL."""
    local_paths = {name: PretrainedWeights(name, settings).find_local_path() for name in WEIGHTS_SOURCES}
    rows = [
        [name, "yes" if path else "no", str(path or WEIGHTS_SOURCES[name].url)]
        for name, path in local_paths.items()
    ]
    print_table(["name", "on disk", "place"], rows)


@weights_commands.command("pull")
@add_setting_options("cache_dir", "checkpoint")
def download_weights(
    settings: Settings,
    names: Annotated[list[str], typer.Argument(help=", ".join([*WEIGHTS_SOURCES, "or OWNER/MODEL."]))],
) -> None:
    """Download weights from their publishers and verify their hashes."""
    has_failed = False
    for name in parse_feature_names(",".join(names)):
        try:
            print(
                fetch_snapshot(name) if is_backbone(name) else PretrainedWeights(name, settings).fetch_files()
            )
        except MemorabilityError as error:
            stderr.print(f"Error ({error.code}): {error.message}")
            has_failed = True
    if has_failed:
        raise typer.Exit(1)
