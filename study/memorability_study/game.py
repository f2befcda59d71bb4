"""The dimensions of the memory game: MediaEval's protocol, scaled down for smaller collections."""

import math
from collections.abc import Collection

from pydantic import BaseModel

from memorability_core.errors import create_invalid_request_error

# A game consists of blocks. A block adds nine trials to the first session: two targets and one vigilance
# clip, each shown twice, and three fillers. It adds six to the second session: two of those fillers and four
# new clips.
MAX_BLOCK_COUNT = 20
# With fewer blocks, the minimum target lag would be less than twice the maximum vigilance lag.
MIN_BLOCK_COUNT = 5
TRIALS_PER_BLOCK = (9, 6)
TARGETS_PER_BLOCK = 2
_CLIPS_PER_BLOCK = (6, 10)  # For games with one session and with two sessions.
_FULL_GAME_LAG_BOUNDS = (45, 100)
VIGILANCE_LAG_BOUNDS = (3, 6)


class GameConfig(BaseModel, frozen=True):
    """The size and timing of a memory game. `blocks` and `sessions` are counts."""

    blocks: int
    sessions: int
    clip_seconds: float
    gap_seconds: float

    @property
    def trial_counts(self) -> list[int]:
        """The number of trials in each session."""
        return [self.blocks * trials_per_block for trials_per_block in TRIALS_PER_BLOCK[: self.sessions]]

    @property
    def targets_per_session(self) -> int:
        """The maximum number of targets that one session measures."""
        return self.blocks * TARGETS_PER_BLOCK

    @property
    def lag_bounds(self) -> tuple[int, int]:
        """The minimum and maximum lag, in clips, between a target and its repeat in the first session."""
        min_lag, max_lag = (math.ceil(lag * self.blocks / MAX_BLOCK_COUNT) for lag in _FULL_GAME_LAG_BOUNDS)
        return min_lag, max_lag

    @property
    def trial_seconds(self) -> float:
        return self.clip_seconds + self.gap_seconds

    @property
    def session_minutes(self) -> list[int]:
        """The duration of each session in minutes, including one minute for the instructions."""
        return [1 + math.ceil(trial_count * self.trial_seconds / 60) for trial_count in self.trial_counts]

    def count_required_participants(self, viewer_count: int, group_sizes: Collection[int]) -> int:
        """Return the participant count that gives each target `viewer_count` viewers in each session.

        `group_sizes` has the number of targets in each group. Assume that every participant finishes all
        sessions, and is tested on at most one clip per group, in one session.
        """
        return max(
            math.ceil(viewer_count * sum(group_sizes) / self.targets_per_session),
            viewer_count * self.sessions * max(group_sizes),
        )


def count_blocks(group_count: int, session_count: int) -> int:
    """Return the number of blocks in a game with `group_count` groups and `session_count` sessions.

    An ungrouped clip counts as one group. Raise `MemorabilityError` if there are too few groups.
    """
    clips_per_block = _CLIPS_PER_BLOCK[session_count - 1]
    if (missing_count := MIN_BLOCK_COUNT * clips_per_block - group_count) > 0:
        single_session_hint = f" A study with --sessions 1 needs {MIN_BLOCK_COUNT * _CLIPS_PER_BLOCK[0]}."
        raise create_invalid_request_error(
            f"Add {missing_count} more clip{'s' * (missing_count > 1)}, as targets or fillers. "
            f"The shortest game needs {MIN_BLOCK_COUNT * clips_per_block} distinct clips, "
            f"and there are {group_count}. Duplicates and versions count once."
            + (single_session_hint if session_count > 1 else "")
        )
    return min(MAX_BLOCK_COUNT, group_count // clips_per_block)
