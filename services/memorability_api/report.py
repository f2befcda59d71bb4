"""The web page's view of some results, as one HTML file that needs no server."""

import base64
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from memorability_core.bundles import BundleFiles
from memorability_core.comparison import MAX_COMPARED_VIDEOS, compare_results
from memorability_core.errors import MemorabilityError
from memorability_core.export import format_library_csv
from memorability_core.files.inputs import LocalInput
from memorability_core.http_bodies import ModelView
from memorability_core.results import Failure, Result

WEB_DIR = Path(__file__).parent / "web"
EMBEDDED_VIDEO_BYTES = 50 * 1024**2  # In all. Videos beyond it are shown by their thumbnails.
_IMPORT = re.compile(r'from "\./([\w-]+\.js)"')


def _modules(name: str, found: dict[str, str]) -> dict[str, str]:
    """An import map of this module and those that it needs. A data URL has no folder, so names are bare."""
    if name not in found:
        text = (WEB_DIR / name).read_text("utf-8")
        code = base64.b64encode(_IMPORT.sub(r'from "\1"', text).encode()).decode()
        found[name] = f"data:text/javascript;charset=utf-8;base64,{code}"
        for other in _IMPORT.findall(text):
            _modules(other, found)
    return found


def render_report(
    outcomes: Sequence[Result | Failure],
    inputs: Sequence[LocalInput],
    bundle: BundleFiles,
    read_video: Callable[[Path, int], bytes | None] | None = None,
) -> str:
    """Videos are embedded only with `read_video`, which takes a path and the most bytes to return."""
    jobs, room = [], EMBEDDED_VIDEO_BYTES
    for place, (outcome, given) in enumerate(zip(outcomes, inputs, strict=True)):
        job: dict[str, object] = {"id": str(place), "video": outcome.video, "caption": given.caption}
        if isinstance(outcome, Failure):
            job |= {"status": "failed", "error": outcome.error.model_dump()}
        else:
            job |= {"status": "done", "result": outcome.model_dump(mode="json")}
            with suppress(MemorabilityError):  # The file was removed, or is being written to.
                if (
                    read_video
                    and given.path
                    and outcome.duration_seconds
                    and (video := read_video(given.path, room))
                ):
                    room -= len(video)
                    job["base64"] = base64.b64encode(video).decode()
        jobs.append(job)
    comparison = compare_results(outcomes) if 2 <= len(outcomes) <= MAX_COMPARED_VIDEOS else None
    content = {
        "jobs": jobs,
        "model": ModelView.from_bundle(bundle).model_dump(),
        "comparison": comparison and comparison.model_dump(exclude={"results"}),
        "csv": format_library_csv(zip(outcomes, (given.caption for given in inputs), strict=True)),
    }
    parts = {
        "style": "".join((WEB_DIR / name).read_text("utf-8") for name in ("style.css", "results.css")),
        "content": json.dumps(content).replace("<", "\\u003c"),
        "modules": json.dumps({"imports": _modules("report.js", {})}),
    }
    return (WEB_DIR / "report.html").read_text("utf-8").format(**parts)
