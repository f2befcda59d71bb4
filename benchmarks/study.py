"""Run MediaEval's memory game with concurrent simulated participants, and kill the API and Redis during it.

The run fails if an acknowledged answer is lost, an inattentive session is not dropped, or the measured scores
differ from the true scores by more than sampling error explains. The labels are simulated: do not train a
shipped model on them.
"""

import argparse
import csv
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from memorability_core.correlations import compute_spearman
from memorability_core.results import TARGETS
from tests.support.processes import Cluster, run_cli, wait_until
from tests.support.simulated_participants import (
    SimulatedParticipant,
    map_fingerprints_to_names,
    write_still_images,
)

FILLER_COUNT = 120
MEAN_TRUE_SCORES = (0.75, 0.6)
# The behaviors of every 20 participants. "leaves" quits during the first session, and "stays away" skips the
# second. The names are part of the participant IDs, which seed the random number generators.
PARTICIPANT_KINDS = ["asleep", "random", "leaves", "leaves", "stays away", "stays away", *["attentive"] * 14]
INATTENTIVE_PRESS_RATES = {"asleep": 0.1, "random": 0.6}  # Probability of a key press, for any clip.


def create_participant(
    http: httpx.Client, study_id: str, participant_index: int, true_scores: dict
) -> SimulatedParticipant:
    """Return a simulated participant whose behavior is selected by `participant_index`.

    `true_scores` maps each target clip's fingerprint to its hit probability in each session.
    """
    kind = PARTICIPANT_KINDS[participant_index % len(PARTICIPANT_KINDS)]

    def should_press(
        participant: SimulatedParticipant, session_number: int, clip_fingerprint: str, lag: int | None
    ) -> bool:
        if kind in INATTENTIVE_PRESS_RATES:
            return participant.rng.random() < INATTENTIVE_PRESS_RATES[kind]
        if lag is None:
            press_probability = 0.08
        elif lag <= 6 and session_number == 1:
            press_probability = 0.95
        else:
            press_probability = true_scores[clip_fingerprint][session_number - 1]
        return participant.rng.random() < press_probability

    return SimulatedParticipant(http, study_id, f"{kind.replace(' ', '-')}-{participant_index}", should_press)


def play_sessions(participant: SimulatedParticipant, trial_seconds: float) -> None:
    """Enroll `participant` and play its sessions, with a mean trial duration of `trial_seconds`."""

    def wait_for_trial() -> None:
        time.sleep(trial_seconds * participant.rng.uniform(0.5, 1.5))

    quits_early = participant.id.startswith("leaves")
    # The API uses HTTP without TLS, and loading CA certificates for each participant would take seconds.
    with httpx.Client(base_url=participant.http.base_url, timeout=120, verify=False) as participant.http:
        participant.enroll_in_study().play_session(
            participant.rng.randrange(170) if quits_early else None, wait_for_trial
        )
        if not participant.id.startswith(("leaves", "stays")):
            participant.play_session(before_answer=wait_for_trial)


def run_study(cluster: Cluster, arguments: argparse.Namespace) -> tuple[list[SimulatedParticipant], dict]:
    """Create and run a study, killing the API and Redis partway through and restarting only the API.

    Return the participants, and the true scores by target file name.
    """
    participant_count = arguments.participants
    redis_process = cluster.start_redis()
    api_process, *consumer_processes = (cluster.start_role(role) for role in ("api", "worker", "scorer"))
    target_directory = write_still_images(cluster.directory / "targets", arguments.targets, 0)
    filler_directory = write_still_images(cluster.directory / "fillers", FILLER_COUNT, 10**6)
    options = [
        "--earliest-hours",
        0,
        "--max-participants",
        participant_count,
        "--seed",
        arguments.seed,
        "--json",
    ]
    cluster.wait_until_ready()
    start_time = time.monotonic()
    completed = run_cli(
        "study", "create", target_directory, "--fillers", filler_directory, "--url", cluster.url, *options
    )
    study = json.loads(completed.stdout)
    print(
        f"Created in {time.monotonic() - start_time:.0f} s: sessions of {study['trials']} trials.", flush=True
    )
    for process in consumer_processes:
        cluster.stop_process(process)
    clip_directory = cluster.data_directory / "studies" / study["id"] / "clips"
    names_by_fingerprint = map_fingerprints_to_names(
        lambda sha256: (clip_directory / sha256).read_bytes(), target_directory
    )
    rng = np.random.default_rng(arguments.seed)
    true_scores = {
        fingerprint: np.clip(MEAN_TRUE_SCORES + 0.13 * rng.normal(size=2), 0.05, 0.99)
        for fingerprint in sorted(names_by_fingerprint, key=names_by_fingerprint.get)
    }
    participants = [
        create_participant(cluster.http, study["id"], arguments.seed * participant_count + index, true_scores)
        for index in range(participant_count)
    ]
    start_time = time.monotonic()
    with ThreadPoolExecutor(participant_count) as executor:
        session_results = executor.map(
            play_sessions, participants, [arguments.trial_seconds] * participant_count
        )
        wait_until(
            lambda: (
                sum(len(participant.acknowledged_presses) for participant in participants)
                > 120 * participant_count
            ),
            3600,
        )
        cluster.kill_process_tree(api_process)
        cluster.kill_process_tree(redis_process)
        cluster.start_role("api")
        list(session_results)
    latencies = np.concatenate([participant.answer_latencies_seconds for participant in participants])
    print(
        f"{len(latencies):,} answers in {time.monotonic() - start_time:.0f} s, and "
        f"{sum(participant.retry_count for participant in participants)} requests sent again. "
        f"An answer took {1000 * np.median(latencies):.0f} ms, and "
        f"{1000 * np.quantile(latencies, 0.95):.0f} ms at the 95th percentile."
    )
    return participants, {
        names_by_fingerprint[fingerprint]: scores for fingerprint, scores in true_scores.items()
    }


def verify_stored_answers(participants: list[SimulatedParticipant], trials: list[dict]) -> bool:
    """Return whether `trials` has exactly the acknowledged answers, and print the mismatch counts."""
    stored_answers = [
        (row["participant"], int(row["position"]) - 1 + 180 * (row["session"] == "2"), row["pressed"] == "1")
        for row in trials
    ]
    acknowledged_answers = {
        (participant.id, *answer)
        for participant in participants
        for answer in participant.acknowledged_presses.items()
    }
    print(
        f"Lost: {len(acknowledged_answers - {*stored_answers})}. "
        f"Extra: {len(stored_answers) - len(acknowledged_answers & {*stored_answers})}."
    )
    return sorted(stored_answers) == sorted(acknowledged_answers)


def verify_dropped_sessions(report: dict) -> bool:
    """Print the dropped session counts in `report`. Return whether every inattentive session was dropped."""
    sessions = [
        (participant["id"], session)
        for participant in report["participants"]
        for session in participant["sessions"]
    ]
    inattentive_dropped, attentive_dropped = (
        [
            bool(session["dropped_for"])
            for participant_id, session in sessions
            if participant_id.startswith((*INATTENTIVE_PRESS_RATES,)) == is_inattentive
        ]
        for is_inattentive in (True, False)
    )
    print(
        f"Dropped: {sum(inattentive_dropped)} of {len(inattentive_dropped)} careless sessions, "
        f"and {sum(attentive_dropped)} of {len(attentive_dropped)} others."
    )
    return all(inattentive_dropped)


def verify_measured_scores(labels: dict, true_scores: dict, target_index: int) -> bool:
    """Print the accuracy of `labels` for `TARGETS[target_index]`. Return whether the RMS error is acceptable.

    The limit is the 99.5th percentile over 2,000 ideal studies with only sampling error: they have the same
    viewer counts, and their hit probabilities equal `true_scores`.
    """
    target, rng = TARGETS[target_index], np.random.default_rng(1)
    rows = [
        (true_scores[video["video"]][target_index], video["measured"][target]) for video in labels["videos"]
    ]
    expected_scores = np.array([score for score, _ in rows])
    scores, viewer_counts, intervals = (
        np.array([measurement[key] for _, measurement in rows]) for key in ("score", "viewers", "interval")
    )
    ideal_scores = rng.binomial(viewer_counts, expected_scores, (2000, len(expected_scores))) / viewer_counts
    ideal_errors = np.sqrt(((ideal_scores - expected_scores) ** 2).mean(1))
    ideal_rhos = [compute_spearman(study_scores, expected_scores) for study_scores in ideal_scores]
    interval_coverage = ((intervals[:, 0] <= expected_scores) & (expected_scores <= intervals[:, 1])).mean()
    rms_error = np.sqrt(((scores - expected_scores) ** 2).mean())
    rho = compute_spearman(scores, expected_scores)
    print(
        f"{target}: {viewer_counts.min()} to {viewer_counts.max()} viewers, "
        f"{viewer_counts.mean():.1f} on average. "
        f"RMS error {rms_error:.3f} (perfect: {ideal_errors.mean():.3f} ± {ideal_errors.std():.3f}), "
        f"bias {(scores - expected_scores).mean():+.3f}, "
        f"ρ {rho:.2f} (perfect: {np.mean(ideal_rhos):.2f} ± {np.std(ideal_rhos):.2f}). "
        f"{interval_coverage:.0%} of the intervals hold. "
        f"Reliability {labels['reliability'][target]['whole']:.2f} (perfect: {np.mean(ideal_rhos) ** 2:.2f})."
    )
    return bool(rms_error <= np.quantile(ideal_errors, 0.995))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--participants", type=int, default=200)
    parser.add_argument("--targets", type=int, default=160)
    parser.add_argument("--trial-seconds", type=float, default=2, help="Mean trial duration; 2 for images.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        Cluster(temporary_directory, model="fast") as cluster,
    ):
        participants, true_scores = run_study(cluster, arguments)
        start_time = time.monotonic()
        report = json.loads(run_cli("study", "status", "--url", cluster.url, "--json").stdout)
        print(f"`study status` took {time.monotonic() - start_time:.1f} s.")
        trials_path, labels_path = cluster.directory / "trials.csv", cluster.directory / "labels.csv"
        run_cli("study", "export", "--url", cluster.url, "--out", trials_path)
        labels = json.loads(run_cli("study", "labels", trials_path, "--out", labels_path, "--json").stdout)
        check_results = [
            verify_stored_answers(participants, list(csv.DictReader(trials_path.read_text().splitlines()))),
            verify_dropped_sessions(report),
            *(
                verify_measured_scores(labels, true_scores, target_index)
                for target_index in range(len(TARGETS))
            ),
        ]
    sys.exit(not all(check_results))


if __name__ == "__main__":
    main()
