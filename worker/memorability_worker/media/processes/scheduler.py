"""Assigns decoder processes, threads and input limits to concurrent jobs."""

import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager

from memorability_core.cpu_count import CPU_COUNT
from memorability_core.files.input_file import InputFile
from memorability_core.settings import Settings
from memorability_worker.media.decoding.sampled_frames import SampledFrames, decode_sampled_frames
from memorability_worker.media.media_file import MediaFile
from memorability_worker.media.processes.pool import DecoderPool
from memorability_worker.media.sampling import Sampling
from memorability_worker.media.shots.timeline import WindowFrames, decode_timeline

MAX_DECODER_THREADS = 4  # Each thread buffers its own frames, and 4K frames are large.


class DecoderScheduler:
    """Runs decoding calls in a `DecoderPool`, and divides the CPU cores among the active jobs.

    `record_time` receives the stage name "decode" and the seconds that a job waited for its decoder.
    """

    def __init__(self, settings: Settings, record_time: Callable[[str, float], None]) -> None:
        self._settings = settings
        self._record_time = record_time
        self._pool = DecoderPool(settings.decode_timeout_seconds)
        self._lock = threading.Lock()
        self._active_job_count = 0

    @contextmanager
    def track_active_job(self) -> Iterator[None]:
        """Count the calling job as active while the block runs."""
        with self._lock:
            self._active_job_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_job_count -= 1

    def create_media_file(self, video: InputFile) -> MediaFile:
        """Return a `MediaFile` for `video` with the configured limits and the per-job thread count."""
        thread_count = max(1, min(MAX_DECODER_THREADS, CPU_COUNT // max(1, self._active_job_count)))
        return MediaFile(
            video.descriptor, self._settings.max_duration_seconds, self._settings.max_pixels, thread_count
        )

    def run_in_decoder[T](self, function: Callable[..., T], video: InputFile, *arguments: object) -> T:
        """Return `function(media_file, *arguments)`, called in a decoder process as a job on `video`."""
        with self.track_active_job():
            return self._pool.call_function(function, self.create_media_file(video), *arguments)

    def decode_samples(self, media: MediaFile, samplings: Sequence[Sampling]) -> SampledFrames:
        """Decode `media` once, and return the frames of each of `samplings`."""
        start_time = time.perf_counter()
        sampled_frames = self._pool.call_function(decode_sampled_frames, media, samplings)
        self._record_time("decode", time.perf_counter() - start_time)
        return sampled_frames

    def stream_timeline(
        self, media: MediaFile, window_samplings: Sequence[Sampling], video_samplings: Sequence[Sampling]
    ) -> Generator[WindowFrames | SampledFrames]:
        """Yield the frames of `window_samplings` for each window of `media`, then of `video_samplings`."""
        wait_seconds, start_time = 0.0, time.perf_counter()
        stream = self._pool.stream_results(decode_timeline, media, window_samplings, video_samplings)
        with closing(stream):
            for frames in stream:
                wait_seconds += time.perf_counter() - start_time
                yield frames
                start_time = time.perf_counter()
        self._record_time("decode", wait_seconds)

    def close(self) -> None:
        """Kill the decoder processes, which fails the calls in progress."""
        self._pool.close()
