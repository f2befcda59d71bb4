/**
 * @file Video player with a synchronized timeline and a heat map overlay. It falls back to thumbnails if the
 * video cannot be played.
 * Playback time equals timeline time, because `video_url` serves a file whose first frame is at time 0.
 */
import { createButton, createElement, setChildren } from "./dom.js";
import { describeHeatmap, renderHeatmapCanvas } from "./heatmap.js";
import { createTimelineView } from "./timeline.js";

const HEATMAP_TOLERANCE_SECONDS = 0.02;
const UNSUPPORTED_FORMAT_MESSAGE = "This browser cannot play this kind of video, so pictures stand in.";
const NOT_EMBEDDED_MESSAGE =
  "This report does not hold the video, so pictures stand in. `--embed-videos` adds up to 50 MB of videos.";

const getMidpointSeconds = (window) => (window.start_seconds + window.end_seconds) / 2;

/**
 * Render the player for `result`. `getEntry` returns the current library entry, and `source` computes heat
 * maps on demand if it has `computeHeatmap`.
 */
export function renderPlayer(getEntry, result, source) {
  const target = result.short_term == null && result.long_term != null ? "long_term" : "short_term";
  const video = createElement("video", {
    controls: true,
    muted: true,
    playsInline: true,
    preload: "auto",
    hidden: true,
  });
  const fallbackImage = createElement("img", { className: "still", alt: "A frame of the video" });
  const overlay = createElement("div", { className: "overlay" });
  const viewport = createElement("div", { className: "screen" }, video, fallbackImage, overlay);
  const statusElement = createElement("p", { className: "soft", attrs: { role: "status" } });
  const heatmapButton = createButton("", toggleHeatmap, {
    hidden: !source.computeHeatmap && !result.heatmap,
  });
  const timeline =
    result.timeline &&
    result.duration_seconds > 0 &&
    createTimelineView(result, target, (window) => seekVideo(getMidpointSeconds(window)));
  // Start on a representative frame, but play from time 0 unless the user has selected a position.
  const initialSeconds =
    result.heatmap?.seconds ??
    (timeline ? getMidpointSeconds(result.timeline[0]) : result.duration_seconds / 2);
  let [currentSeconds, hasUserPosition, isPlayable, fallbackMessage] = [initialSeconds, false, false, null];
  // `map` is undefined while the request is pending.
  let heatmapState = result.heatmap && { seconds: currentSeconds, map: result.heatmap };

  function render() {
    const grid = heatmapState?.map?.[target];
    const thumbnailUrl = timeline
      ? timeline.setCurrentTime(currentSeconds).thumbnail
      : getEntry().thumbnail_url;
    const imageUrl = heatmapState?.map?.frame ?? thumbnailUrl;
    if (imageUrl && !isPlayable && fallbackImage.getAttribute("src") !== imageUrl)
      fallbackImage.src = imageUrl;
    [video.hidden, fallbackImage.hidden] = [!isPlayable, isPlayable || !fallbackImage.src];
    viewport.classList.toggle("heated", Boolean(grid));
    setChildren(overlay, grid && renderHeatmapCanvas(grid, heatmapState.seconds));
    heatmapButton.textContent = heatmapState
      ? "Hide heat map"
      : source.computeHeatmap
        ? "Heat map of this frame"
        : "Show heat map";
    setChildren(
      statusElement,
      heatmapState
        ? (heatmapState.errorMessage ??
            (heatmapState.map
              ? describeHeatmap(grid, heatmapState.seconds)
              : "Hiding each part of the frame in turn. This takes several seconds…"))
        : fallbackMessage,
    );
  }

  /** Update the display to `timeSeconds`, and discard a heat map that belongs to another time. */
  function setCurrentTime(timeSeconds) {
    currentSeconds = Math.min(timeSeconds, result.duration_seconds);
    if (Math.abs(heatmapState?.seconds - currentSeconds) > HEATMAP_TOLERANCE_SECONDS) heatmapState = null;
    render();
  }

  function seekVideo(timeSeconds) {
    hasUserPosition = true;
    if (isPlayable) video.currentTime = timeSeconds;
    setCurrentTime(timeSeconds);
  }

  async function toggleHeatmap() {
    video.pause();
    if (heatmapState) heatmapState = null;
    else if (!source.computeHeatmap) {
      heatmapState = { seconds: result.heatmap.seconds, map: result.heatmap };
      seekVideo(heatmapState.seconds);
    } else {
      hasUserPosition = true;
      // If the position changes before the response arrives, `requestedState` is no longer `heatmapState`, so
      // the stale map is not shown.
      const requestedState = (heatmapState = {
        seconds: (currentSeconds = isPlayable
          ? Math.min(video.currentTime, result.duration_seconds)
          : currentSeconds),
      });
      render();
      await source.computeHeatmap(getEntry(), requestedState.seconds).then(
        (map) => (requestedState.map = map),
        ({ message }) => (requestedState.errorMessage = message),
      );
    }
    render();
  }

  /** Show a thumbnail instead of the video, with `messageParts` as the explanation. */
  function showFallbackImage(...messageParts) {
    [isPlayable, fallbackMessage] = [false, messageParts];
    render();
  }

  function loadVideo() {
    if (!result.duration_seconds) showFallbackImage();
    else if (getEntry().video_url) video.src = getEntry().video_url;
    else showFallbackImage(NOT_EMBEDDED_MESSAGE);
  }

  const setAspectRatio = (width, height) => viewport.style.setProperty("--shape", width / height);
  const showDownloadError = ({ message }) =>
    showFallbackImage(`The video could not be downloaded. ${message} `, createButton("Try again", loadVideo));
  fallbackImage.onload = () =>
    isPlayable || setAspectRatio(fallbackImage.naturalWidth, fallbackImage.naturalHeight);
  fallbackImage.onerror = () => (fallbackImage.hidden = true);
  video.onloadedmetadata = () => {
    if (!video.videoWidth) return showFallbackImage(UNSUPPORTED_FORMAT_MESSAGE);
    [isPlayable, fallbackMessage, video.currentTime] = [true, null, currentSeconds];
    setAspectRatio(video.videoWidth, video.videoHeight);
    return render();
  };
  video.onerror = async () => {
    // Browsers report an immediate download failure as an unsupported format, so check the URL.
    const isNetworkError = video.error.code === MediaError.MEDIA_ERR_NETWORK;
    const downloadError = await source.checkVideoUrl?.({ video_url: video.src }).then(
      () => null,
      (error) => error,
    );
    return downloadError || isNetworkError
      ? showDownloadError(downloadError ?? { message: "The connection broke." })
      : showFallbackImage(UNSUPPORTED_FORMAT_MESSAGE);
  };
  video.onseeking = video.ontimeupdate = () => isPlayable && setCurrentTime(video.currentTime);
  video.onplay = () => {
    if (!hasUserPosition && Math.abs(video.currentTime - initialSeconds) < 0.2) video.currentTime = 0;
    [hasUserPosition, heatmapState] = [true, null];
    render();
  };
  loadVideo();
  render();
  return [
    viewport,
    timeline && timeline.element,
    createElement("div", { className: "line" }, statusElement, heatmapButton),
  ];
}
