"""Creation of a `Study` from scored videos and the owner's options."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from memorability_core.errors import MemorabilityError, create_invalid_request_error, format_name_list
from memorability_core.hashing import hash_text
from memorability_core.results import TARGETS, Failure, Result
from memorability_study.game import GameConfig, count_blocks
from memorability_study.http_bodies import StudyRequest
from memorability_study.records import MAX_CLIP_SECONDS, MAX_PARTICIPANTS, Clip, Study

MEDIAEVAL_CLIP_SECONDS = 7
STILL_IMAGE_SECONDS = 1
_DURATION_TOLERANCE_SECONDS = 0.5


def _validate_names(request: StudyRequest, names: list[str]) -> None:
    """Raise `MemorabilityError` if `names` has duplicates, or lacks a clip name that `request` uses."""
    if duplicate_names := [name for name, count in Counter(names).items() if count > 1]:
        raise create_invalid_request_error(
            f"Clip names must be unique, but these are duplicated: {format_name_list(duplicate_names)}."
        )
    if unknown_names := sorted({*request.fillers, *request.groups} - {*names}):
        raise create_invalid_request_error(f"The batch has no item named {format_name_list(unknown_names)}.")


def _format_notes(names_by_reason: Iterable[tuple[str, list[str]]]) -> list[str]:
    """Return one note for each (reason, clip names) pair in `names_by_reason` that has any names."""
    return [
        f"{reason} ({len(names)}): {format_name_list(names, 5)}" for reason, names in names_by_reason if names
    ]


def _select_usable_clips(
    request: StudyRequest, scored_videos: Sequence[tuple[str, Result | Failure]]
) -> tuple[list[Clip], list[str]]:
    """Return one clip per distinct video in `scored_videos`, and notes that list the excluded videos.

    Exclude failed, blank and duplicate videos. Among duplicates, a target takes precedence over a filler.
    """
    filler_names, clips_by_hash = set(request.fillers), dict[str, Clip]()
    excluded_names: dict[str, list[str]] = {}
    for sha256, outcome in sorted(
        scored_videos, key=lambda scored_video: scored_video[1].video in filler_names
    ):
        name, group = outcome.video, request.groups.get(outcome.video)
        if isinstance(outcome, Failure):
            excluded_names.setdefault(outcome.error.code, []).append(name)
        elif not outcome.detail:
            excluded_names.setdefault("blank", []).append(name)
        elif existing_clip := clips_by_hash.get(sha256):
            excluded_names.setdefault("a copy of another", []).append(name)
            clips_by_hash[sha256] = existing_clip.model_copy(update={"group": existing_clip.group or group})
        else:
            predicted_scores = {
                target: getattr(outcome, target) for target in TARGETS if target in outcome.detail
            }
            clips_by_hash[sha256] = Clip(
                video=name,
                sha256=sha256,
                is_target=name not in filler_names,
                group=group,
                predicted=predicted_scores,
            )
    notes = _format_notes((f"Left out as {reason}", names) for reason, names in excluded_names.items())
    return list(clips_by_hash.values()), notes


def _compute_clip_seconds(targets: list[Clip], durations: dict[str, float]) -> float:
    """Return the default clip duration in seconds for `targets`, from their `durations` by video name.

    Use the median, limited to `MEDIAEVAL_CLIP_SECONDS`, or the longest version's duration if that is greater,
    because versions might differ only at the end. Clamp it to [`STILL_IMAGE_SECONDS`, `MAX_CLIP_SECONDS`].
    """
    video_durations = [durations[clip.video] for clip in targets if durations[clip.video]]
    typical_seconds = min(MEDIAEVAL_CLIP_SECONDS, statistics.median(video_durations or [0]))
    version_durations = [durations[clip.video] for clip in targets if clip.group]
    return round(min(MAX_CLIP_SECONDS, max(STILL_IMAGE_SECONDS, typical_seconds, *version_durations)), 1)


def plan_study(
    study_id: str,
    request: StudyRequest,
    scored_videos: Sequence[tuple[str, Result | Failure]],
    model_name: str,
) -> Study:
    """Create the study for `request` from `scored_videos`, which are (SHA-256, outcome) pairs.

    Raise `MemorabilityError` if clip names are invalid, there are too few usable clips, or the study requires
    more than `MAX_PARTICIPANTS` participants.
    """
    options = request.options
    _validate_names(request, [outcome.video for _, outcome in scored_videos])
    clips, notes = _select_usable_clips(request, scored_videos)
    if not (targets := [clip for clip in clips if clip.is_target]):
        raise create_invalid_request_error(" ".join(["The batch has no usable target clip.", *notes]))
    try:
        block_count = count_blocks(len({clip.group_key for clip in clips}), options.sessions)
    except MemorabilityError as error:
        raise create_invalid_request_error(" ".join([error.message, *notes])) from error
    durations = {
        outcome.video: outcome.duration_seconds or 0
        for _, outcome in scored_videos
        if isinstance(outcome, Result)
    }
    clip_seconds = options.seconds or _compute_clip_seconds(targets, durations)
    game = GameConfig(
        blocks=block_count,
        sessions=options.sessions,
        clip_seconds=clip_seconds,
        gap_seconds=options.gap_seconds,
    )
    required_participant_count = game.count_required_participants(
        options.viewers, Counter(clip.group_key for clip in targets).values()
    )
    if required_participant_count > MAX_PARTICIPANTS:
        raise create_invalid_request_error(
            f"The study requires {required_participant_count:,} participants, "
            f"and the limit is {MAX_PARTICIPANTS:,}. "
            f"Reduce `viewers` from {options.viewers}, or split the targets across studies."
        )
    truncated_names = [
        clip.video for clip in targets if durations[clip.video] > clip_seconds + _DURATION_TOLERANCE_SECONDS
    ]
    padded_names = [
        clip.video for clip in clips if 0 < durations[clip.video] < clip_seconds - _DURATION_TOLERANCE_SECONDS
    ]
    notes += _format_notes(
        [
            (f"Targets cut to their first {clip_seconds:g} s", truncated_names),
            ("Short clips that hold their last frame", padded_names),
        ]
    )
    # Derive the seed from the batch id, which participants do not know, unlike the study id.
    seed = int(hash_text("seed", request.batch_id)[:15], 16) if options.seed is None else options.seed
    return Study(
        id=study_id,
        options=options,
        seed=seed,
        game=game,
        clips=clips,
        model=model_name,
        participants_needed=required_participant_count,
        notes=notes,
    )
