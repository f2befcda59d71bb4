"""Exports a highlight as an OTIO timeline or a CMX 3600 EDL, using OpenTimelineIO."""

from contextlib import suppress
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Any

from memorability_core.export import get_window_note
from memorability_core.extras import require_extra
from memorability_core.highlights import HIGHLIGHT_DISCLAIMER
from memorability_core.progress_bar import replace_control_characters
from memorability_core.results import Highlight, Moment, Result, Window
from memorability_worker.media.encoding.excerpts import ExportMetadata, compute_frame_range

_TIMECODE_RATES = [
    Fraction(rate) * factor for rate in (24, 30, 48, 60) for factor in (1, Fraction(1000, 1001))
]
_TIMECODE_RATES += [Fraction(25), Fraction(50)]


def _import_otio() -> Any:
    """Return the `opentimelineio` module. Raise an error if the "edit-lists" extra is not installed."""
    require_extra("edit-lists")
    import opentimelineio

    return opentimelineio


def _parse_start_timecode(timecode: str | None, frame_rate: Fraction) -> int:
    """Return `timecode` as a frame number at `frame_rate`, or 0 if it is None or invalid.

    Video editors number a file's frames from its start timecode.
    """
    with suppress(ValueError):
        return round(_import_otio().opentime.from_timecode(timecode or "", float(frame_rate)).value)
    return 0


def _compute_overlap_seconds(window: Window, moment: Moment) -> float:
    """Return the overlap of `window` and `moment` in seconds. A negative value is the gap between them."""
    return min(window.end_seconds, moment.end_seconds) - max(window.start_seconds, moment.start_seconds)


class _OtioBuilder:
    """Builds the OTIO tracks, markers and time ranges of a highlight.

    Frames are counted at the rate in `export_metadata`, and written with `declared_rate`.
    """

    def __init__(
        self,
        result: Result,
        highlight: Highlight,
        export_metadata: ExportMetadata,
        url: str,
        declared_rate: Fraction,
    ) -> None:
        self.otio, self._result, self._highlight = _import_otio(), result, highlight
        self._export_metadata, self._url, self._declared_rate = export_metadata, url, float(declared_rate)
        self.clip_name = " ".join(replace_control_characters(PurePosixPath(result.video).name).split())
        self.start_frame_number = _parse_start_timecode(export_metadata.timecode, export_metadata.frame_rate)

    def get_frame_range(self, interval: Moment | Window) -> range:
        return compute_frame_range(
            interval.start_seconds, interval.end_seconds, self._export_metadata.frame_rate
        )

    def create_time_range(self, start_frame: int, frame_count: int) -> Any:
        opentime = self.otio.opentime
        return opentime.TimeRange(
            *(opentime.RationalTime(value, self._declared_rate) for value in (start_frame, frame_count))
        )

    def create_source_range(self, frame_range: range) -> Any:
        """Return the OTIO time range of `frame_range`, offset by the source's start timecode."""
        return self.create_time_range(self.start_frame_number + frame_range.start, len(frame_range))

    def create_marker(self, window: Window, marked_range: Any, is_selected: bool) -> Any:
        """Return a marker over `marked_range` with the score of `window`.

        It is green if `is_selected`, otherwise red for an out-of-distribution window and yellow for the rest.
        """
        score = getattr(window, self._highlight.target)
        label_parts = ["" if score is None else f"{score:.0%}", get_window_note(window)]
        fields = window.model_dump(include={"start_seconds", "end_seconds", "short_term", "long_term"})
        return self.otio.schema.Marker(
            " ".join([*filter(None, label_parts), f"at {window.start_seconds:.1f} s"]),
            marked_range,
            "GREEN" if is_selected else "RED" if window.unfamiliar else "YELLOW",
            {"memorability": fields},
        )

    def create_track(self, kind: str) -> Any:
        """Return a track of `kind` ("Video" or "Audio") with one clip per moment of the highlight."""
        schema = self.otio.schema
        available_range = self.create_source_range(
            compute_frame_range(0, self._result.duration_seconds or 0, self._export_metadata.frame_rate)
        )
        track = schema.Track(kind, kind=kind)
        for moment in self._highlight.moments:
            media_reference = schema.ExternalReference(self._url, available_range)
            source_range = self.create_source_range(self.get_frame_range(moment))
            track.append(schema.Clip(self.clip_name, media_reference, source_range))
        return track


def to_otio(result: Result, highlight: Highlight, export_metadata: ExportMetadata, url: str) -> str:
    """Return `highlight` as OTIO JSON whose clips reference the video at `url`.

    Each timeline window is a marker on the nearest clip, so extending a clip reveals the adjacent scores.
    """
    builder = _OtioBuilder(result, highlight, export_metadata, url, export_metadata.frame_rate)
    tracks = [builder.create_track(kind) for kind in ("Video", "Audio")[: 1 + export_metadata.has_audio]]
    for window in result.timeline or []:
        overlaps = [_compute_overlap_seconds(window, moment) for moment in highlight.moments]
        marked_range = builder.create_source_range(builder.get_frame_range(window))
        marker = builder.create_marker(window, marked_range, is_selected=max(overlaps) > 0)
        tracks[0][overlaps.index(max(overlaps))].markers.append(marker)
    metadata = {
        "model": result.model,
        "model_id": result.model_id,
        "target": highlight.target,
        "note": HIGHLIGHT_DISCLAIMER,
    }
    timeline = builder.otio.schema.Timeline(
        f"{builder.clip_name} highlight", tracks, metadata={"memorability": metadata}
    )
    return builder.otio.adapters.write_to_string(timeline, "otio_json")


def to_edl(result: Result, highlight: Highlight, export_metadata: ExportMetadata, url: str) -> str:
    """Return `highlight` as a CMX 3600 EDL whose clips reference the video at `url`.

    EDL markers use record time, so only the windows that overlap a selected moment have a marker.
    """
    # Timecode supports only certain rates. A multiple of the source rate keeps cuts on frame boundaries.
    source_rate = export_metadata.frame_rate
    timecode_rate = min(_TIMECODE_RATES, key=lambda rate: (rate % source_rate != 0, abs(rate - source_rate)))
    # OpenTimelineIO treats 29.97 as drop-frame, which is correct only for a drop-frame source timecode.
    is_drop_frame = ";" in (export_metadata.timecode or "")
    declared_rate = timecode_rate if is_drop_frame else Fraction(round(timecode_rate))
    builder = _OtioBuilder(
        result, highlight, export_metadata._replace(frame_rate=timecode_rate), url, declared_rate
    )
    track, record_frame_count = builder.create_track("Video"), 0
    for clip, moment in zip(track, highlight.moments, strict=True):
        clip.metadata["cmx_3600"] = {
            "reel": "AX",
            "comments": [] if record_frame_count else [HIGHLIGHT_DISCLAIMER],
        }
        frame_range = builder.get_frame_range(moment)
        for window in result.timeline or []:
            if _compute_overlap_seconds(window, moment) > 0:
                frame_offset = max(0, builder.get_frame_range(window).start - frame_range.start)
                marked_range = builder.create_time_range(record_frame_count + frame_offset, 0)
                clip.markers.append(builder.create_marker(window, marked_range, is_selected=True))
        record_frame_count += len(frame_range)
    timeline = builder.otio.schema.Timeline(
        f"{builder.clip_name} highlight at {float(timecode_rate):.5g} fps", [track]
    )
    return builder.otio.adapters.write_to_string(timeline, "cmx_3600", rate=float(declared_rate))
