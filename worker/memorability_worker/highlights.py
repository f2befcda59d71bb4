"""Writes a highlight as a frame, a clip or an edit list."""

from pathlib import Path

from memorability_core.files.input_file import InputFile
from memorability_core.highlights import FRAME_FORMATS, HighlightOptions, choose_highlight
from memorability_core.results import Result
from memorability_core.store.base import translate_disk_errors
from memorability_worker.media.encoding.edit_lists import to_edl, to_otio
from memorability_worker.media.encoding.excerpts import read_export_metadata, write_clip, write_frame
from memorability_worker.media.processes.scheduler import DecoderScheduler


def write_highlight(
    decoders: DecoderScheduler,
    video: InputFile,
    result: Result,
    options: HighlightOptions,
    output_path: Path,
    video_url: str,
) -> Result:
    """Select a highlight from `result` according to `options`, and write it to `output_path`.

    Return the brief form of `result` with its `highlight` field set. An edit list references `video` by
    `video_url`.
    """
    highlight = choose_highlight(result, options)
    if options.format in FRAME_FORMATS:
        seconds = highlight.moments[0].start_seconds
        decoders.run_in_decoder(write_frame, video, seconds, options.format, output_path.absolute())
    elif options.format == "mp4":
        decoders.run_in_decoder(write_clip, video, highlight.moments, output_path.absolute())
    else:
        serialize_edit_list = to_otio if options.format == "otio" else to_edl
        export_metadata = decoders.run_in_decoder(read_export_metadata, video)
        edit_list_text = serialize_edit_list(result, highlight, export_metadata, video_url)
        with translate_disk_errors():
            output_path.write_text(edit_list_text, "utf-8")
    return result.drop_explanations().model_copy(update={"highlight": highlight})
