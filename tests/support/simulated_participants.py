"""Simulated participants that use only a study's participant HTTP routes. Their answers are synthetic."""

import hashlib
import shutil
import time
from dataclasses import dataclass, field
from random import Random

import httpx
from PIL import Image

from memorability_core.hashing import hash_file
from tests.support.media import create_random_texture, write_static_clip


def write_still_images(directory, image_count, first_seed):
    """Create `directory` with `image_count` textured PNG images, seeded from `first_seed`, and return it."""
    directory.mkdir(parents=True)
    for index in range(image_count):
        Image.fromarray(create_random_texture(first_seed + index)).save(directory / f"{index:03}.png")
    return directory


def write_collection(directory):
    """Write the clips, groups file and consent text of a minimal study to `directory`, and return it.

    There are 20 usable targets, of which the first two are versions of one video, and 31 usable fillers. Four
    more files are unusable: one corrupt, one empty, one blank and one duplicate.
    """
    target_directory = write_still_images(directory / "targets", 20, 5000)
    filler_directory = write_still_images(directory / "fillers", 30, 6000)
    write_static_clip(filler_directory / "moving.mp4", 6100)
    (target_directory / "broken.mp4").write_text("No video.")
    (target_directory / "empty.mp4").touch()
    Image.new("RGB", (64, 64)).save(filler_directory / "black.png")
    shutil.copy(target_directory / "005.png", filler_directory / "copy.png")
    (directory / "groups.csv").write_text("video,group\n000.png,<b>Advert</b>\n001.png,<b>Advert</b>\n")
    (directory / "consent.txt").write_text("I agree to <b>play</b>.\r\n\r\nAnd to come back.", "utf-8-sig")
    return directory


def compute_fingerprint(clip_bytes):
    """Return the SHA-256 of the MP4 `clip_bytes` up to the end of its `mdat` box, excluding the padding."""
    mdat_offset = clip_bytes.index(b"mdat") - 4
    mdat_size = int.from_bytes(clip_bytes[mdat_offset : mdat_offset + 4])
    return hashlib.sha256(clip_bytes[: mdat_offset + mdat_size]).hexdigest()


def map_fingerprints_to_names(read_study_clip, target_directory):
    """Return the name of each file in `target_directory`, keyed by the fingerprint of its study clip.

    `read_study_clip` takes the SHA-256 of an uploaded file and returns the bytes of its study clip.
    """
    return {
        compute_fingerprint(read_study_clip(hash_file(path))): path.name
        for path in target_directory.iterdir()
    }


def press_on_every_repeat(participant, session_number, clip_fingerprint, lag):
    """Return True if the clip is a repeat, that is, if `lag` is not None."""
    return lag is not None


def press_with_clip_hit_rate(participant, session_number, clip_fingerprint, lag):
    """Return whether to press: always for a repeat with `lag` up to 6, and at random for a later repeat.

    The hit rate is derived from `clip_fingerprint`, so it is constant for each clip.
    """
    return lag is not None and (lag <= 6 or participant.rng.random() < int(clip_fingerprint[0], 16) / 15)


@dataclass
class SimulatedParticipant:
    """A participant that plays a study over HTTP.

    `press_policy` takes the participant, the session number, the clip's fingerprint and the number of trials
    since its first presentation (None for a new clip), and returns whether to press.
    """

    http: httpx.Client
    study_id: str
    id: str
    press_policy: object = press_on_every_repeat
    secret: str = "a secret of enough length"
    first_index_by_fingerprint: dict = field(default_factory=dict)
    acknowledged_presses: dict = field(default_factory=dict)
    answer_latencies_seconds: list = field(default_factory=list)
    retry_count: int = 0

    def __post_init__(self):
        self.rng = Random(self.id)

    def send_request(self, method, path, **options):
        """Send a request to `path` under the study's participant route, and return the response.

        Retry transport errors every 0.5 s, and raise `TimeoutError` after 240 attempts.
        """
        headers = {"X-Participant": self.id, "X-Secret": self.secret}
        for _ in range(240):
            try:
                return self.http.request(method, f"/play/{self.study_id}/{path}", headers=headers, **options)
            except httpx.TransportError:
                self.retry_count += 1
                time.sleep(0.5)
        raise TimeoutError(f"{method} {path} failed with a transport error in all 240 attempts")

    def fetch_view(self):
        return self.send_request("GET", "participant").raise_for_status().json()

    def enroll_in_study(self):
        self.send_request("PUT", "participant").raise_for_status()
        return self

    def submit_answer(self, trial_index, answer):
        return self.send_request("PUT", f"answers/{trial_index}", json={"answer": answer})

    def play_session(self, max_trial_count=None, before_answer=lambda: None):
        """Answer up to `max_trial_count` remaining trials of the open session, if any, and return `self`.

        Call `before_answer` before submitting each answer.
        """
        if (view := self.fetch_view())["stage"] != "playing":
            return self
        for trial_index in range(view["next"], view["end"])[:max_trial_count]:
            clip_bytes = self.send_request("GET", f"clips/{trial_index}").raise_for_status().content
            clip_fingerprint = compute_fingerprint(clip_bytes)
            first_index = self.first_index_by_fingerprint.setdefault(clip_fingerprint, trial_index)
            lag = trial_index - first_index or None
            is_pressed = self.press_policy(self, view["sessions_finished"] + 1, clip_fingerprint, lag)
            before_answer()
            started_at = time.perf_counter()
            self.submit_answer(trial_index, "pressed" if is_pressed else "passed").raise_for_status()
            self.answer_latencies_seconds.append(time.perf_counter() - started_at)
            self.acknowledged_presses[trial_index] = bool(is_pressed)
        return self
