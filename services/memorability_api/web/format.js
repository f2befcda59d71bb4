/** @file Display labels, and formatters for numbers, times and sizes. */

export const TARGET_LABELS = { short_term: "Minutes later", long_term: "Days later" };
export const JOB_STATUS_LABELS = {
  queued: "Waiting",
  running: "Scoring…",
  done: "Done",
  failed: "Failed",
  cancelled: "Cancelled",
};

export const formatPercent = (fraction, fractionDigits = 0) => `${(100 * fraction).toFixed(fractionDigits)}%`;
export const formatPercentagePoints = (scoreDifference, fractionDigits = 0) =>
  `${(100 * scoreDifference).toFixed(fractionDigits)} points`;
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
export const formatDateTime = (timestamp) =>
  new Date(timestamp).toLocaleString(undefined, {
    month: "short",
    day: "numeric",
    hour: "numeric",
    minute: "2-digit",
  });
export const formatByteSize = (byteCount) =>
  byteCount < 1e6
    ? `${Math.ceil(byteCount / 1e3)} kB`
    : byteCount < 1e9
      ? `${(byteCount / 1e6).toFixed(1)} MB`
      : `${(byteCount / 1e9).toFixed(1)} GB`;

/** Format `seconds` as minutes, seconds and tenths, such as "1:05.3". */
export function formatTimestamp(seconds) {
  const tenths = Math.round(10 * seconds);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

export const formatTimeRange = ({ start_seconds: start, end_seconds: end }) =>
  end > start ? `${formatTimestamp(start)} to ${formatTimestamp(end)}` : formatTimestamp(start);

/** Format a result's `duration_seconds`, which is null for input without video and 0 for a still image. */
export const formatDuration = ({ duration_seconds: seconds }) =>
  seconds == null ? "No video" : seconds ? formatTimestamp(seconds) : "Still";

/** Return the name of model `id`, followed by a prefix of `id` if several `models` have that name. */
export const formatModelName = (models, id) => {
  const { name } = models.find((model) => model.id === id) ?? { name: id };
  return models.filter((model) => model.name === name).length > 1 ? `${name} (${id.slice(0, 4)})` : name;
};
