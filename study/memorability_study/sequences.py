"""Generation of a participant's trial sequence: the selection and order of clips."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from random import Random

from memorability_core.array_type import Array
from memorability_study.game import TRIALS_PER_BLOCK, VIGILANCE_LAG_BOUNDS, GameConfig
from memorability_study.records import Clip, SessionSequence, TrialRole

_RoleAssignment = tuple[int, TrialRole]  # An index into the study's clips, and that clip's role.


def _choose_targets(
    game: GameConfig, clips: Sequence[Clip], viewer_counts: Array, rng: Random
) -> list[list[int]]:
    """Return, for each session, the indices of the target `clips` with the lowest `viewer_counts`.

    At most one clip per group is selected across all sessions.
    """
    indices_by_group, counts_by_session = defaultdict(list), viewer_counts.tolist()
    for clip_index in rng.sample(range(len(clips)), len(clips)):
        if clips[clip_index].is_target:
            indices_by_group[clips[clip_index].group_key].append(clip_index)
    version_indices = list(indices_by_group.values())
    # Indexed by session and group: the version with the fewest viewers, and its viewer count.
    least_viewed_indices = [
        [min(clip_indices, key=session_counts.__getitem__) for clip_indices in version_indices]
        for session_counts in counts_by_session
    ]
    min_viewer_counts = [
        [session_counts[clip_index] for clip_index in clip_indices]
        for session_counts, clip_indices in zip(counts_by_session, least_viewed_indices, strict=True)
    ]
    # Divide the groups evenly between the sessions, even if few participants return for the second.
    max_targets_per_session = min(game.targets_per_session, math.ceil(len(version_indices) / game.sessions))
    # Break ties in favor of larger groups, whose versions are each selected less often.
    candidates = sorted(
        (viewer_count, -len(version_indices[group_index]), rng.random(), session_index, group_index)
        for session_index, session_counts in enumerate(min_viewer_counts)
        for group_index, viewer_count in enumerate(session_counts)
    )
    selected_groups, target_counts = dict[int, None](), [0] * game.sessions
    for *_, session_index, group_index in candidates:
        if target_counts[session_index] < max_targets_per_session and group_index not in selected_groups:
            selected_groups[group_index] = None
            target_counts[session_index] += 1
    # The session that filled last received only the remaining groups, so reassign the selected groups by the
    # difference in their viewer counts between the sessions.
    ordered_groups = iter(
        sorted(
            selected_groups,
            key=lambda group_index: min_viewer_counts[0][group_index] - min_viewer_counts[-1][group_index],
        )
    )
    return [
        [clip_indices[group_index] for group_index in islice(ordered_groups, target_count)]
        for clip_indices, target_count in zip(least_viewed_indices, target_counts, strict=True)
    ]


def _choose_unassigned_clips(
    clips: Sequence[Clip], targets_by_session: list[list[int]], rng: Random
) -> list[int]:
    """Return one index into `clips` for each group that has no clip in `targets_by_session`.

    Fillers come last, so `pop` returns them before any target clip.
    """
    used_groups = {
        clips[clip_index].group_key for target_indices in targets_by_session for clip_index in target_indices
    }
    clip_indices = sorted(
        range(len(clips)), key=lambda clip_index: (not clips[clip_index].is_target, rng.random())
    )
    index_by_group = {
        clips[clip_index].group_key: clip_index
        for clip_index in clip_indices
        if clips[clip_index].group_key not in used_groups
    }
    return sorted(index_by_group.values(), key=lambda clip_index: not clips[clip_index].is_target)


def _get_lag_range(bounds: tuple[int, int]) -> range:
    """Return the valid position offsets between a first presentation and its repeat.

    Both the offset and the number of intervening clips (offset minus 1) are within `bounds`.
    """
    return range(bounds[0] + 1, bounds[1] + 1)


def _sample_position_pairs(game: GameConfig, rng: Random) -> list[tuple[int, int]] | None:
    """Return random (first presentation, repeat) positions in the first session of `game`.

    Vigilance pairs come first, then target pairs. Return None if this attempt cannot place all pairs.
    """
    pairs, trials_per_block = [], TRIALS_PER_BLOCK[0]
    for block_start in range(0, game.trial_counts[0], trials_per_block):
        lag = rng.choice(_get_lag_range(VIGILANCE_LAG_BOUNDS))
        first_position = block_start + rng.randrange(trials_per_block - lag)
        pairs.append((first_position, first_position + lag))
    free_positions = set(range(game.trial_counts[0])).difference(*pairs)
    lags = _get_lag_range(game.lag_bounds)
    for position in rng.sample(sorted(free_positions), len(free_positions)):
        if position in free_positions and (
            candidates := [
                paired_position
                for paired_position in sorted(free_positions)
                if abs(paired_position - position) in lags
            ]
        ):
            paired_position = rng.choice(candidates)
            pairs.append((min(position, paired_position), max(position, paired_position)))
            free_positions -= {position, paired_position}
            if len(pairs) == game.blocks + game.targets_per_session:
                return pairs
    return None


def _build_session_sequence(assignments: Sequence[_RoleAssignment]) -> SessionSequence:
    return SessionSequence(
        clips=[clip_index for clip_index, _ in assignments], roles=[role for _, role in assignments]
    )


def generate_sequence(
    game: GameConfig, clips: Sequence[Clip], viewer_counts: Array, rng: Random
) -> list[SessionSequence]:
    """Return one participant's random sequence of `clips` for each session of `game`.

    `viewer_counts` has shape (sessions, clips), and includes reserved views. If there are too few targets,
    fillers are repeated instead, so that every participant sees the same number of repeats. A second session
    with no targets is omitted.
    """
    targets_by_session = _choose_targets(game, clips, viewer_counts, rng)
    unassigned_indices = _choose_unassigned_clips(clips, targets_by_session, rng)

    def assign_roles(
        target_indices: list[int], total_count: int, padding_role: TrialRole = "filler"
    ) -> list[_RoleAssignment]:
        """Return `target_indices` as targets, shuffled with `padding_role` clips up to `total_count`."""
        assignments: list[_RoleAssignment] = [(clip_index, "target") for clip_index in target_indices]
        assignments += [
            (unassigned_indices.pop(), padding_role) for _ in range(total_count - len(target_indices))
        ]
        return rng.sample(assignments, total_count)

    long_term_repeats = (
        assign_roles(targets_by_session[1], game.targets_per_session)
        if game.sessions > 1 and targets_by_session[1]
        else []
    )
    short_term_repeats = assign_roles([], game.blocks, "vigilance")
    short_term_repeats += assign_roles(targets_by_session[0], game.targets_per_session)
    single_presentations = assign_roles(
        [], game.trial_counts[0] - 2 * len(short_term_repeats) - len(long_term_repeats)
    )
    single_presentations += [(clip_index, "filler") for clip_index, _ in long_term_repeats]
    rng.shuffle(single_presentations)
    while (pairs := _sample_position_pairs(game, rng)) is None:
        pass
    assignment_by_position = {
        position: assignment
        for pair, assignment in zip(pairs, short_term_repeats, strict=True)
        for position in pair
    }
    first_session = _build_session_sequence(
        [
            assignment_by_position.get(position) or single_presentations.pop()
            for position in range(game.trial_counts[0])
        ]
    )
    if not long_term_repeats:
        return [first_session]
    new_fillers = assign_roles([], game.trial_counts[1] - len(long_term_repeats))
    second_assignments = long_term_repeats + new_fillers
    second_session = _build_session_sequence(rng.sample(second_assignments, len(second_assignments)))
    return [first_session, second_session]
