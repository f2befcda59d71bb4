"""Tests of the game's dimensions, and of the lag, balance and group constraints on sequences."""

import math
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memorability_core.errors import MemorabilityError
from memorability_study.game import GameConfig, count_blocks
from memorability_study.participation import Participation, count_viewers
from memorability_study.records import AnswerHistory, Clip, Options, Participant, Study
from memorability_study.sequences import generate_sequence

START_TIME = datetime(2027, 1, 1, 12, tzinfo=UTC)


def create_study(group_sizes, filler_count, session_count=2):
    """Return a study with one target group per item of `group_sizes`, and `filler_count` fillers."""
    clips = [
        Clip(
            video=f"{group_index}-{index}",
            sha256=f"{group_index}-{index}",
            is_target=True,
            group=f"g{group_index}" if size > 1 else None,
        )
        for group_index, size in enumerate(group_sizes)
        for index in range(size)
    ]
    clips += [Clip(video=f"f{index}", sha256=f"f{index}", is_target=False) for index in range(filler_count)]
    block_count = count_blocks(len(group_sizes) + filler_count, session_count)
    game = GameConfig(blocks=block_count, sessions=session_count, clip_seconds=7, gap_seconds=1)
    return Study(
        id="", options=Options(), seed=0, game=game, clips=clips, model="", participants_needed=1, notes=[]
    )


@st.composite
def draw_study(draw, max_target_count=400, allow_versions=True):
    """Draw a study with up to `max_target_count` ungrouped targets and enough fillers for a game."""
    group_sizes = [1] * draw(st.integers(1, max_target_count)) + draw(
        st.lists(st.integers(2, 4), max_size=12 * allow_versions)
    )
    session_count = draw(st.integers(1, 2))
    return create_study(
        group_sizes,
        max(0, 10 + 20 * session_count - len(group_sizes)) + draw(st.integers(0, 200)),
        session_count,
    )


def enroll_participant(study, contributions=(), seed=0, enrolled_at=START_TIME):
    """Return a new participation in `study`, with a sequence balanced against `contributions`."""
    sequence = generate_sequence(
        study.game, study.clips, count_viewers(study, contributions, enrolled_at), Random(seed)
    )
    return Participation(
        study,
        Participant(id=f"p{seed}", secret_hash="", enrolled_at=enrolled_at, sequence=sequence),
        AnswerHistory(),
    )


def simulate_answers(participation, trial_count=None, answer_overrides=(), delay_seconds=()):
    """Return `participation` with correct answers to its first `trial_count` trials (all by default).

    `answer_overrides` and `delay_seconds` map trial indices to a different answer and to a preceding delay.
    """
    clip_indices = [trial.clip_index for trial in participation.planned_trials[:trial_count]]
    answers = [
        dict(answer_overrides).get(
            trial_index, "pressed" if clip_index in clip_indices[:trial_index] else "passed"
        )
        for trial_index, clip_index in enumerate(clip_indices)
    ]
    seconds = np.cumsum(
        [8 + dict(delay_seconds).get(trial_index, 0) for trial_index in range(len(clip_indices))]
    ).tolist()
    return Participation(
        participation.study, participation.participant, AnswerHistory(given=answers, seconds=seconds)
    )


def count_target_viewers(study, contributions, now=START_TIME):
    return count_viewers(study, contributions, now)[:, [clip.is_target for clip in study.clips]]


def find_repeat_pairs(participation, role, session):
    """Return the trial indices of both presentations of each clip that repeats with `role` in `session`."""
    trial_indices_by_clip = defaultdict(list)
    for trial_index, trial in enumerate(participation.planned_trials):
        trial_indices_by_clip[trial.clip_index].append(trial_index)
    return [
        indices
        for indices in trial_indices_by_clip.values()
        if len(indices) > 1
        and (
            participation.planned_trials[indices[-1]].role,
            participation.planned_trials[indices[-1]].session,
        )
        == (role, session)
    ]


def test_full_game_matches_mediaeval_protocol():
    participation = enroll_participant(create_study([1] * 80, 120))
    first_roles, second_roles = (
        Counter(session_sequence.roles) for session_sequence in participation.participant.sequence
    )
    assert first_roles == {"target": 80, "vigilance": 40, "filler": 60} and second_roles == {
        "target": 40,
        "filler": 80,
    }
    assert participation.study.game.lag_bounds == (45, 100) and participation.study.game.session_minutes == [
        25,
        17,
    ]
    assert [
        participation.planned_trials[first_index].role
        for first_index, _ in find_repeat_pairs(participation, "target", 2)
    ] == ["filler"] * 40
    assert len({trial.clip_index for trial in participation.planned_trials}) == 200


@pytest.mark.parametrize(
    ("group_count", "session_count", "expected_message"), [(24, 2, "26 more clips"), (29, 1, "1 more clip,")]
)
def test_undersized_collection_error_reports_missing_clip_count(group_count, session_count, expected_message):
    with pytest.raises(MemorabilityError, match=f"Add {expected_message}"):
        count_blocks(group_count, session_count)


@given(draw_study(), st.integers(0, 1000))
def test_sequences_satisfy_lag_and_group_constraints_for_any_collection(study, seed):
    participation, game = enroll_participant(study, seed=seed), study.game
    assert participation.participant == enroll_participant(study, seed=seed).participant
    assert participation.participant.sequence != enroll_participant(study, seed=seed + 1).participant.sequence
    assert [len(session_sequence.clips) for session_sequence in participation.participant.sequence] in (
        game.trial_counts,
        game.trial_counts[:1],
    )
    presentation_counts = Counter(trial.clip_index for trial in participation.planned_trials)
    assert max(presentation_counts.values()) == 2 and len(
        {study.clips[clip_index].group_key for clip_index in presentation_counts}
    ) == len(presentation_counts)
    assert all(
        study.clips[trial.clip_index].is_target and presentation_counts[trial.clip_index] == 2
        for trial in participation.planned_trials
        if trial.role == "target"
    )

    short_term_pairs, vigilance_pairs = (
        find_repeat_pairs(participation, "target", 1) + find_repeat_pairs(participation, "filler", 1),
        find_repeat_pairs(participation, "vigilance", 1),
    )
    assert (len(short_term_pairs), len(vigilance_pairs)) == (
        game.targets_per_session,
        game.blocks,
    ) and game.lag_bounds[0] >= 12
    for pairs, (min_lag, max_lag) in ((short_term_pairs, game.lag_bounds), (vigilance_pairs, (3, 6))):
        assert all(min_lag < repeat_index - first_index <= max_lag for first_index, repeat_index in pairs)
    long_term_pairs = find_repeat_pairs(participation, "target", 2) + find_repeat_pairs(
        participation, "filler", 2
    )
    assert len(long_term_pairs) == game.targets_per_session * (len(participation.participant.sequence) - 1)
    assert all(participation.planned_trials[first_index].session == 1 for first_index, _ in long_term_pairs)


@settings(max_examples=30)
@given(draw_study(120, allow_versions=False), st.integers(1, 12))
def test_concurrent_participants_are_balanced_across_targets(study, participant_count):
    contributions = []
    for seed in range(participant_count):
        contributions.append(enroll_participant(study, contributions, seed).compute_viewer_contribution())
    assert np.ptp(count_target_viewers(study, contributions), axis=1).max() <= 1


@settings(max_examples=30)
@given(draw_study(120), st.integers(1, 4))
def test_required_participant_count_yields_requested_viewer_count(study, requested_viewer_count):
    group_sizes, contributions = (
        Counter(clip.group_key for clip in study.clips if clip.is_target).values(),
        [],
    )
    for seed in range(study.game.count_required_participants(requested_viewer_count, group_sizes)):
        contributions.append(
            simulate_answers(enroll_participant(study, contributions, seed)).compute_viewer_contribution()
        )
    viewer_counts = count_target_viewers(study, contributions)
    assert (
        viewer_counts.min() >= requested_viewer_count - 1
        and viewer_counts.mean() >= requested_viewer_count - 0.1
    )


@settings(max_examples=20)
@given(draw_study(200, allow_versions=False), st.randoms(use_true_random=False))
def test_targets_of_abandoned_and_dropped_sessions_are_reassigned(study, rng):
    contributions, expiry_time = [], START_TIME + timedelta(days=4)
    for seed in range(6):
        participation = enroll_participant(study, contributions, seed)
        if seed:
            contributions.append(
                simulate_answers(
                    participation, rng.randrange(len(participation.planned_trials) + 1)
                ).compute_viewer_contribution()
            )
        else:
            contributions.append(
                simulate_answers(
                    participation, study.game.trial_counts[0], dict.fromkeys(range(180), "passed")
                ).compute_viewer_contribution()
            )
    assert not len(contributions[0].completed_views)
    initial_counts, game = count_target_viewers(study, contributions, expiry_time), study.game
    viewer_deficits, targets_per_session = (
        initial_counts.max() - initial_counts,
        min(game.targets_per_session, initial_counts.shape[1] / game.sessions),
    )
    # Enroll the minimum number of participants that could raise every target to the highest viewer count,
    # plus one.
    for seed in range(
        1 + max(math.ceil(viewer_deficits.sum(1).max() / targets_per_session), viewer_deficits.sum(0).max())
    ):
        contributions.append(
            enroll_participant(study, contributions, 6 + seed, expiry_time).compute_viewer_contribution()
        )
    assert count_target_viewers(study, contributions, expiry_time).min() >= initial_counts.max()


def test_void_trial_and_its_repeat_are_excluded_and_not_counted_as_misses():
    participation = enroll_participant(create_study([1] * 20, 30))
    (first_index, repeat_index), (valid_first_index, void_repeat_index), *_ = find_repeat_pairs(
        participation, "target", 1
    )
    (long_term_first_index, long_term_repeat_index), *_ = find_repeat_pairs(participation, "target", 2)
    answer_overrides = {
        first_index: "void",
        repeat_index: "passed",
        void_repeat_index: "void",
        long_term_first_index: "void",
        long_term_repeat_index: "passed",
    }
    trials = [
        trial
        for session in simulate_answers(
            participation, answer_overrides=answer_overrides
        ).valid_trials_by_session
        for trial in session
    ]
    valid_indices = {trial.position - 1 + 45 * (trial.session - 1) for trial in trials}
    assert set(range(75)) - valid_indices == set(answer_overrides) and valid_first_index in valid_indices
    assert all(trial.pressed == trial.repeat for trial in trials)


def test_repeat_delayed_beyond_tolerance_is_excluded():
    participation = enroll_participant(create_study([1] * 20, 30))
    delayed_repeat_positions = {
        repeat_index + 1
        for role in ("target", "vigilance")
        for first_index, repeat_index in find_repeat_pairs(participation, role, 1)
        if first_index < 22 <= repeat_index
    }
    for delay_seconds, excluded_positions in ((600, set()), (3600, delayed_repeat_positions)):
        (trials,) = simulate_answers(
            participation, 45, delay_seconds={22: delay_seconds}
        ).valid_trials_by_session
        assert set(range(1, 46)) - {trial.position for trial in trials} == excluded_positions
    assert delayed_repeat_positions


def test_second_session_opens_24_to_72_hours_after_passed_first_session():
    participation = enroll_participant(create_study([1] * 20, 30))
    after_first_session, offsets_hours = simulate_answers(participation, 45), (0, 23.9, 24.1, 71.9, 72.1)
    stages = [
        after_first_session.get_stage(after_first_session.last_seen_at + timedelta(hours=offset))
        for offset in offsets_hours
    ]
    assert stages == ["waiting", "waiting", "playing", "playing", "done"]
    assert simulate_answers(participation, 46).get_stage(START_TIME + timedelta(hours=73)) == "playing"
    failed_participation = simulate_answers(participation, 45, dict.fromkeys(range(45), "passed"))
    assert failed_participation.get_stage(START_TIME + timedelta(hours=30)) == "done" and not len(
        failed_participation.compute_viewer_contribution().reserved_views
    )
