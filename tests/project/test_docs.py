"""Tests that the documentation's examples run, its links resolve and its reference tables are complete."""

import importlib
import os
import re
import shlex
import shutil
import sys
import tomllib

import pytest

from memorability_core.errors import ErrorCode
from memorability_core.settings import Settings
from memorability_trainer.build import load_recipe
from memorability_trainer.data.readers import read_dataset
from memorability_trainer.heads import FEATURE_HEAD_KINDS, FINE_TUNED_KIND, import_head_module
from memorability_trainer.recipes.schema import (
    FusionRecipe,
    HeadRecipe,
    Recipe,
    ScreeningRecipe,
    SetRecipe,
    SourceRecipe,
    UnlabeledRecipe,
)
from tests.conftest import REPOSITORY_ROOT
from tests.support.media import write_static_clip, write_video
from tests.support.processes import CLI_COMMAND, run_cli, run_process
from tests.support.simulated_participants import SimulatedParticipant, press_with_clip_hit_rate
from tests.support.synthetic_datasets import create_synthetic_dataset, write_labels

PAGE_PATHS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
# These commands are long-running and have dedicated tests, so only their options are checked here.
PARSE_ONLY_COMMAND_PATTERN = re.compile(
    r"^((\./run|memorability) (serve|api|worker|scorer|benchmark|study create)\b.*)", re.M
)
# These commands require Docker, root or the public datasets, or run the test suite.
SKIPPED_COMMAND_PATTERN = re.compile(
    r"^(docker compose|\./run (test|images|models)|\./run benchmark gpu).*", re.M
)
# These commands use no shell syntax, so they run in this process.
IN_PROCESS_COMMAND_PATTERN = re.compile(r"\./run (?!benchmark)[^|$<>;&#]+")


def parse_code_blocks(page_path):
    """Return (language, text) for each fenced code block in the Markdown file `page_path`."""
    return re.findall(r"^```(\w+)\n(.*?)^```", page_path.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory containing the input files that the documentation's examples use."""
    directory = tmp_path_factory.mktemp("desk")
    (directory / "test-set").mkdir()
    for seed, name in enumerate(["clip.mp4", "test-set/a.mp4", "test-set/b.mp4"], 300):
        write_static_clip(directory / name, seed)
    (directory / "captions.tsv").write_text("a.mp4\tA dog runs\nb.mp4\tA quiet lake\n")
    create_synthetic_dataset(directory / "my-data", 16)
    create_synthetic_dataset(directory / "my-test-data", 9, seed=1)
    create_synthetic_dataset(directory / "my-studies" / "memory-game", 10, seed=2)
    ratings_directory = create_synthetic_dataset(directory / "my-studies" / "ratings", 10, seed=3)
    write_labels(
        ratings_directory,
        [(row.name, 7 * row.labels["short_term"]) for row in read_dataset(ratings_directory)],
    )
    (pip_path := directory / ".venv" / "bin" / "pip").parent.mkdir(parents=True)
    pip_path.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m pip "$@" --target installed\n')
    pip_path.chmod(0o755)
    (directory / "run").write_text(
        f'#!/bin/sh\n[ "$1" = benchmark ] && exec {shlex.quote(str(REPOSITORY_ROOT))}/run "$@"\n'
        f'exec {shlex.join(CLI_COMMAND)} "$@"\n'
    )
    (directory / "run").chmod(0o755)
    return directory


@pytest.fixture
def completed_study(working_directory, service, created_study):
    """Add `created_study` to `service`, and complete both sessions with four simulated participants."""
    study_directory, study, _ = created_study
    shutil.copytree(study_directory / "targets", working_directory / "my-videos")
    shutil.copytree(study_directory / "studies", service.data_directory / "studies", dirs_exist_ok=True)
    for participant_index in range(4):
        SimulatedParticipant(
            service.http, study["id"], f"p{participant_index}", press_with_clip_hit_rate
        ).enroll_in_study().play_session().play_session()
    yield
    service.http.delete(f"/v1/studies/{study['id']}")


@pytest.mark.parametrize(
    "page_path",
    [page_path for page_path in PAGE_PATHS if parse_code_blocks(page_path)],
    ids=lambda page_path: page_path.name,
)
def test_documented_examples_succeed(page_path, working_directory, service, checkpoints, request):
    if page_path.name == "study.md":
        request.getfixturevalue("completed_study")
    if page_path.name == "edit.md":
        for name, image in zip(
            ("cut-a.mp4", "cut-b.mp4"), request.getfixturevalue("reference_images"), strict=True
        ):
            write_video(working_directory / name, [image] * 10, 10)
    environment = os.environ | {"MEMORABILITY_CHECKPOINT": ",".join(checkpoints)}
    environment["KEY"] = service.key
    environment["PYTHONPATH"] = str(working_directory / "installed")
    for language, text in parse_code_blocks(page_path):
        text = text.replace("http://127.0.0.1:8000", service.url)
        if file_name_match := re.match(
            r"# (\S+\.(toml|py))\n", text
        ):  # The block defines a file for later commands.
            (working_directory / file_name_match[1]).parent.mkdir(exist_ok=True)
            (working_directory / file_name_match[1]).write_text(text)
        elif language == "toml":
            (working_directory / "recipe.toml").write_text(text)
            assert load_recipe(str(working_directory / "recipe.toml")).heads
        elif language in ("sh", "python"):
            script = PARSE_ONLY_COMMAND_PATTERN.sub(
                lambda line: line[0].partition("#")[0] + " --help", SKIPPED_COMMAND_PATTERN.sub("", text)
            )
            lines = script.replace("\\\n", "").strip().splitlines()
            if language == "python":
                completed_processes = [
                    run_process([sys.executable, "-c", text], cwd=working_directory, env=environment)
                ]
            elif all(map(IN_PROCESS_COMMAND_PATTERN.fullmatch, lines)):
                completed_processes = (
                    run_cli(*shlex.split(line)[1:], cwd=working_directory, checkpoint=",".join(checkpoints))
                    for line in lines
                )
            else:
                completed_processes = [
                    run_process(
                        ["bash", "-euo", "pipefail", "-c", script], cwd=working_directory, env=environment
                    )
                ]
            for completed in completed_processes:
                assert completed.returncode == 0 and '"error":' not in completed.stdout, (
                    text + completed.stdout + completed.stderr
                )


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda page_path: page_path.name)
def test_links_resolve_to_existing_file_and_heading(page_path):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page_path.read_text()):
        target_path = page_path.parent / name if name else page_path
        assert target_path.exists(), name
        headings = re.findall("^#+ (.+)", target_path.read_text(), re.M) if anchor else [""]
        assert anchor in [heading.lower().replace(" ", "-") for heading in headings], anchor


def test_reference_lists_every_setting_and_error_code():
    text = (REPOSITORY_ROOT / "docs" / "reference.md").read_text()
    for name, field in Settings.model_fields.items():
        default = re.search(
            rf"^\| `{name.upper()}` \| (.*) \| {re.escape(field.description)} \|$", text, re.M
        )[1]
        assert not isinstance(field.default, int | str) or default == f"`{field.default}`"
    assert [code for code in ErrorCode if f"`{code}`" not in text] == []


def test_every_recipe_key_is_documented_in_its_section():
    text = (REPOSITORY_ROOT / "docs" / "recipes.md").read_text()
    sections = dict(section.split("\n", 1) for section in text.split("\n### ")[1:])
    head_kinds = [*FEATURE_HEAD_KINDS, FINE_TUNED_KIND]
    expected_keys_by_section = {
        "The recipe": [*Recipe.model_fields, "extends", "replace_features"],
        "A head": [*HeadRecipe.model_fields, *SourceRecipe.model_fields],
        "Kinds and options": [
            *head_kinds,
            *(key for kind in head_kinds for key in import_head_module(kind).Options.model_fields),
        ],
        "A set": SetRecipe.model_fields,
        "Unlabelled images": UnlabeledRecipe.model_fields,
        "Screening": ScreeningRecipe.model_fields,
        "The fusion": FusionRecipe.model_fields,
    }
    assert [
        key
        for title, keys in expected_keys_by_section.items()
        for key in keys
        if f"`{key}`" not in sections[title]
    ] == []


def test_cli_and_package_versions_match_changelog():
    latest_version = re.search("^## (.+)", (REPOSITORY_ROOT / "CHANGELOG.md").read_text(), re.M)[1]
    assert run_cli("--version").stdout == f"memorability {latest_version}\n"
    assert (
        tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
        == latest_version
    )


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in (REPOSITORY_ROOT / "benchmarks").glob("[a-z]*.py"))
)
def test_benchmark_module_is_importable_and_has_docstring(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
