"""Tests of trial parsing, label computation, reliability and version comparison."""

import csv
import json
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from memorability_core.correlations import compute_spearman
from memorability_core.errors import MemorabilityError
from memorability_scorer.sources import InputFeatures
from memorability_study.analysis import is_significantly_higher
from memorability_study.collection import collect_clips
from memorability_study.labels import Measured, compute_labels, format_labels_csv
from memorability_study.trials import Trial, format_trials_csv, parse_trials
from memorability_trainer.data.deduplication import group_duplicates
from memorability_trainer.data.examples import Example
from memorability_trainer.data.readers import read_dataset
from tests.support.processes import run_cli
from tests.support.simulated_participants import write_still_images

TRIALS_CSV_HEADER = "participant,session,position,video,role,repeat,pressed\n"


def create_session(
    participant_id, session_number=1, vigilance_hit_count=5, false_alarm_count=0, recognized_videos=("a.mp4",)
):
    """Return ten first presentations, five vigilance repeats (session 1 only), and repeats of two targets.

    The targets are a.mp4 and b.mp4, and those in `recognized_videos` are pressed.
    """
    first_presentations = ["a.mp4", "b.mp4", *"cdefghij"] if session_number == 1 else "klmnopqrst"
    rows = [
        (video, "target" if "." in video else "filler", False, index < false_alarm_count)
        for index, video in enumerate(first_presentations)
    ]
    rows += [
        (f"v{index}", "vigilance", True, index < vigilance_hit_count)
        for index in range(5 * (session_number == 1))
    ]
    rows += [(video, "target", True, video in recognized_videos) for video in ("a.mp4", "b.mp4")]
    return [Trial(participant_id, session_number, position, *row) for position, row in enumerate(rows, 1)]


SESSIONS = [
    create_session("at-both-limits", vigilance_hit_count=3, false_alarm_count=4),
    create_session("good", recognized_videos=("a.mp4", "b.mp4")),
    create_session("asleep", vigilance_hit_count=2, recognized_videos=()),
    create_session("eager", false_alarm_count=5),
    create_session("good", 2, recognized_videos=("b.mp4",)),
    create_session("at-both-limits", 2, false_alarm_count=5),
]


def test_labels_command_scores_passing_sessions_and_reports_dropped_count(tmp_path):
    (trials_path := tmp_path / "trials.csv").write_text(format_trials_csv(SESSIONS, {}))
    process = run_cli("study", "labels", trials_path, "--out", tmp_path / "labels.csv")
    assert (
        "Dropped 3 of 6 sessions: 1 caught under 60% of vigilance repeats, and 2 had over 40%"
        in process.stdout
    )
    first_row, second_row = csv.DictReader((tmp_path / "labels.csv").read_text().splitlines())
    columns = ("short_term", "long_term", "short_term_viewers", "long_term_viewers", "false_alarm_rate")
    assert [[float(row[column]) for column in columns] for row in (first_row, second_row)] == [
        [1, 0, 2, 1, 0.5],
        [0.5, 1, 2, 1, 0.5],
    ]
    lenient_arguments = ["--min-vigilance", 0, "--max-false-alarms", 1, "--json"]
    lenient_labels = json.loads(
        run_cli("study", "labels", trials_path, "--out", tmp_path / "all.csv", *lenient_arguments).stdout
    )
    assert lenient_labels["videos"][0]["measured"]["short_term"]["score"] == 0.75
    assert "one of the inputs" in run_cli("study", "labels", trials_path, "--out", trials_path).stderr

    trials_path.write_text(format_trials_csv(SESSIONS[2:4], {}))
    previous_csv = (tmp_path / "labels.csv").read_text()
    assert run_cli("study", "labels", trials_path, "--out", tmp_path / "labels.csv").returncode == 1
    assert (tmp_path / "labels.csv").read_text() == previous_csv


@pytest.mark.parametrize(
    "transform_csv",
    [
        lambda text: "My study\n\n" + text.replace(",", ";").replace("target", "Target") + ";;;;;;\n",
        lambda text: text.replace(",1\r", ",TRUE\r").replace(",0\r", ",0.0\r"),
        lambda text: text + text,
        lambda text: TRIALS_CSV_HEADER + "\n".join(text.splitlines()[:0:-1]),
    ],
)
def test_csv_format_variants_give_same_labels(transform_csv):
    assert compute_labels(
        parse_trials(transform_csv(format_trials_csv(SESSIONS, {})), "t.csv")[0]
    ) == compute_labels(SESSIONS)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("video,short_term\na,1\n", "no header found"),
        (TRIALS_CSV_HEADER, "no trials yet"),
        (TRIALS_CSV_HEADER.replace(",pressed", "") + "p,1,1,a,target,0\n", "lacks pressed"),
        (TRIALS_CSV_HEADER + "p,3,1,a,target,0,0\n", "line 2: session is '3'"),
        (TRIALS_CSV_HEADER + "p,1,1,a,foil,0,0\n", "role is 'foil'"),
        (TRIALS_CSV_HEADER + "p,1,1,a,target,0,0.5\n", "pressed is '0.5'"),
        (TRIALS_CSV_HEADER + "p,1,1,a,target,0,\n", "pressed is empty"),
        (TRIALS_CSV_HEADER + "p,1,1.5,a,target,0,0\n", "must be an integer"),
        (TRIALS_CSV_HEADER + "p,1,1,a,target,0,0\np,1,1,a,target,0,1\n", "line 3: an earlier row"),
    ],
)
def test_invalid_trials_csv_is_rejected_with_specific_message(text, expected_message):
    with pytest.raises(MemorabilityError, match=expected_message):
        parse_trials(text, "t.csv")


def test_escaped_names_round_trip_and_training_resolves_files_and_version_groups(tmp_path):
    names = ["-a.png", "=b,é.png", "c.png"]
    trials = [Trial("p", 1, position, name, "target", True, True) for position, name in enumerate(names)]
    text = format_trials_csv([trials], dict.fromkeys(names[:2], "+cuts"))
    assert "'=b" in text and "'+cuts" in text
    sessions, groups = parse_trials(text.removeprefix("\ufeff"), "t.csv")
    assert sessions == [trials]
    (tmp_path / "labels.csv").write_text(format_labels_csv(compute_labels(sessions), groups), "utf-8")
    for name in names:
        (tmp_path / name).touch()
    rows = read_dataset(tmp_path)
    assert [(row.video_paths[0].name, row.viewer_counts) for row in rows] == [
        (name, {"short_term": 1}) for name in names
    ]
    first_version, second_version, ungrouped_example = group_duplicates(
        [Example("set", row, InputFeatures({}, ())) for row in rows]
    )
    assert first_version.group == second_version.group != ungrouped_example.group


def simulate_sessions(hit_rates, participant_count, seed):
    """Return `participant_count` sessions in which each video is pressed at its rate in `hit_rates`."""
    rng = Random(seed)
    return [
        [
            Trial(
                str(participant_index),
                1,
                video_index,
                str(video_index),
                "target",
                True,
                rng.random() < hit_rate,
            )
            for video_index, hit_rate in enumerate(hit_rates)
        ]
        for participant_index in range(participant_count)
    ]


def test_reliability_predicts_correlation_between_studies_and_required_viewer_count():
    true_hit_rates = np.random.default_rng(0).uniform(0.4, 0.9, 400)
    first_labels, second_labels = (
        compute_labels(simulate_sessions(true_hit_rates, 12, seed)) for seed in (0, 1)
    )
    reliability = first_labels.reliability["short_term"]
    scores = [
        np.array([label.measured["short_term"].score for label in labels.videos])
        for labels in (first_labels, second_labels)
    ]
    assert (
        reliability.whole == pytest.approx(compute_spearman(*scores), abs=0.07)
        and reliability.split_half < reliability.whole < 0.7
    )
    larger_study_reliability = compute_labels(
        simulate_sessions(true_hit_rates, 12 + reliability.more_viewers, 2), target_reliability=0.7
    ).reliability["short_term"]
    assert (
        larger_study_reliability.whole == pytest.approx(0.8, abs=0.04)
        and larger_study_reliability.more_viewers == 0
    )
    assert (
        compute_labels(simulate_sessions([0.6] * 400, 12, 0)).reliability["short_term"].more_viewers is None
    )
    assert (
        compute_labels(simulate_sessions(true_hit_rates, 1, 0)).reliability["short_term"].split_half is None
    )


@given(*[st.lists(st.booleans(), min_size=1, max_size=60)] * 2)
def test_wilson_interval_fisher_test_and_spearman_match_scipy(first_presses, second_presses):
    expected_interval = stats.binomtest(sum(first_presses), len(first_presses)).proportion_ci(method="wilson")
    assert Measured.from_presses(first_presses).interval == pytest.approx(expected_interval, abs=1e-4)
    contingency_table = [
        [sum(presses), len(presses) - sum(presses)] for presses in (first_presses, second_presses)
    ]
    assert is_significantly_higher(
        Measured.from_presses(first_presses), Measured.from_presses(second_presses)
    ) == (stats.fisher_exact(contingency_table, "greater").pvalue < 0.025)
    x, y = np.cumsum([0, 1, *first_presses]), np.cumsum([1, 1, *first_presses[::-1]]) % 7
    assert compute_spearman(x, y) == pytest.approx(stats.spearmanr(x, y).statistic)


def test_innermost_directory_determines_clip_role_and_groups_file_is_validated(tmp_path):
    outer_directory, inner_directory = (
        write_still_images(tmp_path / "all", 3, 0),
        write_still_images(tmp_path / "all" / "some", 2, 5),
    )
    (groups_path := tmp_path / "groups.csv").write_text("Cuts\nVideo;Group\n000.png;Ad\n001;ad\n002.png;\n")
    collection = collect_clips([outer_directory], [inner_directory], groups_path)
    assert [local_input.name for local_input in collection.inputs] == [
        "000.png",
        "001.png",
        "002.png",
        "fillers/000.png",
        "fillers/001.png",
    ]
    assert collection.groups == {"000.png": "Ad", "001.png": "Ad"} and collection.count_groups() == 4
    swapped_collection = collect_clips([inner_directory], [outer_directory], None)
    assert (len(swapped_collection.targets), len(swapped_collection.fillers)) == (2, 3)
    messages_by_invalid_rows = {
        "9.png,a": "line 2: '9.png' matches no clip",
        "0,a\n0,b": "in the group 'a'",
        "0,a\n1,b": "no two",
    }
    for rows, expected_message in messages_by_invalid_rows.items():
        groups_path.write_text(f"video,group\n{rows}\n")
        with pytest.raises(MemorabilityError, match=expected_message):
            collect_clips([outer_directory], [inner_directory], groups_path)
