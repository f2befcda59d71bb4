"""Tests of input discovery, output formats and the protection of existing files."""

import codecs
import csv
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memorability.local.output_files import validate_run_file_names, write_scores
from memorability_core.errors import ErrorInfo, MemorabilityError
from memorability_core.export import to_csv
from memorability_core.files.inputs import collect_inputs
from memorability_core.results import Failure
from tests.conftest import REPOSITORY_ROOT
from tests.support.media import write_static_clip
from tests.support.processes import run_cli
from tests.support.synthetic_datasets import create_synthetic_dataset

pytestmark = pytest.mark.main_path

RUN_FILENAME = "me19mem_us_shortterm_run1.csv"


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with videos, misnamed videos, a captions file, a dataset and a bundle."""
    directory = tmp_path_factory.mktemp("working_directory")
    for seed, name in enumerate(["a.mp4", "b.mp4"]):
        write_static_clip(directory / name, seed)
    for name in ("no-suffix", "misnamed.csv", "misnamed.npz"):
        shutil.copy(directory / "a.mp4", directory / name)
    (directory / "link.html").symlink_to(directory / "a.mp4")
    (directory / "captions.csv").write_text("video,caption\nb.mp4,a wall\n")
    create_synthetic_dataset(directory / "data" / "dev", 9)
    (directory / "data" / "dev" / "captions.txt").write_text("clip1.png\ta wall\n")
    shutil.copytree(REPOSITORY_ROOT / "models" / "fast", directory / "model")
    return directory


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("score --report a.mp4 b.mp4", "must end in .html"),
        ("score --out a.mp4 b.mp4", "must end in .csv"),
        ("score b.mp4 --out cut.edl", "must end in .csv"),
        ("score b.mp4 --out new/scores.xlsx", "must end in .csv"),
        ("score b.mp4 --report scores.csv", "must end in .html"),
        ("score b.mp4 --report link.html", "contains a video"),
        ("score b.mp4 --out no-suffix", "contains a video"),
        ("score b.mp4 --out misnamed.csv", "contains a video"),
        ("score b.mp4 --out both --report both", "both the scores and the report"),
        ("score b.mp4 --captions captions.csv --out captions.csv", "one of the inputs"),
        ("score b.mp4 --model model --out model/manifest.json", "one of the inputs"),
        ("submit --out a.mp4 b.mp4", "must end in .csv"),
        ("extract --features aesthetic --out a.mp4 b.mp4", "must end in .npz"),
        ("extract --features aesthetic --out misnamed.npz b.mp4", "contains a video"),
        ("evaluate fast --data data --out data/dev/labels.csv", "one of the inputs"),
        ("evaluate fast --data data/dev/labels.csv --out data/dev/captions.txt", "one of the inputs"),
        ("evaluate fast --data data --report data/dev/clip1.png", "must end in .html"),
        ("train sun2018-run5 --data data --out a.mp4", "contains files that are not part of a bundle"),
    ],
)
def test_command_rejects_output_that_is_an_input_a_video_or_has_wrong_suffix(
    working_directory, command, expected_message
):
    def read_directory_contents():
        return {path: path.is_file() and path.read_bytes() for path in working_directory.rglob("*")}

    contents_before, process = read_directory_contents(), run_cli(*command.split(), cwd=working_directory)
    assert (
        process.returncode == 1
        and expected_message in process.stderr
        and read_directory_contents() == contents_before
    )


def test_output_suffix_selects_format_and_existing_output_is_replaced(
    working_directory, score_paths, tmp_path
):
    outcomes = [
        result.model_copy(update={"video": "été.mp4"})
        for result in score_paths([working_directory / "a.mp4"] * 2)
    ]
    for name in ("s.csv", "s.tsv", "s.json", "s.jsonl"):
        write_scores(tmp_path / name, outcomes)
    for name, separator in (("s.csv", ","), ("s.tsv", "\t")):
        assert (tmp_path / name).read_bytes().startswith(codecs.BOM_UTF8)
        rows = csv.DictReader((tmp_path / name).read_text("utf-8-sig").splitlines(), delimiter=separator)
        assert [row["video"] for row in rows] == ["été.mp4"] * 2
    records = [json.loads(line) for line in (tmp_path / "s.jsonl").read_bytes().splitlines()]
    assert json.loads((tmp_path / "s.json").read_bytes()) == records
    assert run_cli("score", working_directory / "a.mp4", "--out", tmp_path / "s.csv").returncode == 0
    assert (tmp_path / "s.csv").read_bytes().startswith(b"video,")


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Zl", "Zp"]), min_size=1).map(
        lambda name: f"a{name}"
    )
)
def test_csv_preserves_any_name_when_decoded_as_excel_does(name):
    data = to_csv([Failure(video=name, error=ErrorInfo(code="x", message="y"))]).encode()
    text = data.decode("utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "cp1252")
    assert next(csv.DictReader(text.splitlines()))["video"] == name


def test_run_file_lists_escaped_basenames_and_rejects_duplicates(working_directory, score_paths, tmp_path):
    (result,) = score_paths([working_directory / "a.mp4"])
    expected_names = {
        "sources/video7.webm": "video7.webm",
        "-Xy_9.mp4": "-Xy_9.mp4",
        "été.mp4": "été.mp4",
        "=SUM(A1)": "'=SUM(A1)",
    }
    write_scores(
        tmp_path / RUN_FILENAME, [result.model_copy(update={"video": name}) for name in expected_names]
    )
    assert [line.split(",")[0] for line in (tmp_path / RUN_FILENAME).read_text("utf-8").splitlines()] == [
        *expected_names.values()
    ]
    with pytest.raises(MemorabilityError, match=r"duplicates: x\.mp4"):
        validate_run_file_names([tmp_path / RUN_FILENAME], ["a/x.mp4", "b/x.mp4"])


def test_directory_scan_finds_all_media_and_reports_skipped_paths(tmp_path, capsys):
    media_names = ["PXL_1.MP", "a.jfif", "b.m2t", "c.mod", "d.HEIF"]
    for name in [
        *media_names,
        "@eaDir/a.jfif/SYNOPHOTO_THUMB_M.jpg",
        "#recycle/old.mp4",
        ".hidden.mp4",
        "notes.txt",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [local_input.name for local_input in collect_inputs([tmp_path])] == media_names
    stderr_text = capsys.readouterr().err
    assert (
        "videos or images: notes.txt\n" in stderr_text
        and "unreadable: #recycle, .hidden.mp4, @eaDir\n" in stderr_text
    )
