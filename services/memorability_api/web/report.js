/**
 * @file Entry point of the standalone report. Results, comparison and videos are embedded in the HTML file.
 */
import { getElementById } from "./dom.js";
import { parseLocationHash } from "./state.js";
import { startWorkspace } from "./workspace.js";

const { jobs, model, comparison, csv } = JSON.parse(getElementById("content").textContent);
const entries = jobs.map(({ base64, ...job }) => ({
  id: job.id,
  name: job.video,
  job,
  open_jobs: [],
  ranks: {},
  video_url:
    base64 &&
    URL.createObjectURL(new Blob([Uint8Array.from(atob(base64), (character) => character.charCodeAt(0))])),
  thumbnail_url: job.result?.timeline?.[job.result.timeline.length >> 1].thumbnail,
}));

/**
 * Sort `matches` in place by `column` in `order`, and return them. The "added" column keeps the input order.
 */
function sortEntries(matches, column, order) {
  const sign = order === "descending" ? -1 : 1;
  if (column === "video")
    return matches.sort((a, b) => sign * a.name.localeCompare(b.name, undefined, { numeric: true }));
  // Entries without a value sort last.
  const getSortValue = ({ job }) =>
    job.result?.[column === "length" ? "duration_seconds" : column] ?? 1e9 * sign;
  return column === "added" ? matches : matches.sort((a, b) => sign * (getSortValue(a) - getSortValue(b)));
}

/** Return one page of the entries whose name or caption contains every word of `search`. */
function searchLibrary({ search, sort, order, offset, limit }) {
  const words = search.toLowerCase().split(/\s+/);
  const matches = entries.filter(({ name, job }) =>
    words.every((word) => `${name} ${job.caption ?? ""}`.toLowerCase().includes(word)),
  );
  return {
    entries: sortEntries(matches, sort, order).slice(offset, offset + limit),
    found: matches.length,
    total: entries.length,
    open: 0,
    models: [model],
  };
}

/** Return the embedded comparison, filtered to `selectedEntries`. Throw if the report has no comparison. */
function compareEntries(selectedEntries) {
  if (!comparison)
    throw {
      message: "This report has too many videos to compare. Run `memorability compare` on some of them.",
    };
  const names = new Set(selectedEntries.map(({ name }) => name));
  return {
    pairs: comparison.pairs.filter(({ first, second }) => names.has(first) && names.has(second)),
    ranking: Object.fromEntries(
      Object.entries(comparison.ranking).map(([target, rankedNames]) => [
        target,
        rankedNames.filter((name) => names.has(name)),
      ]),
    ),
  };
}

if (entries.length <= 2 && !parseLocationHash().openIds.length)
  location.replace(`#show=${entries.map(({ id }) => id)}`);
startWorkspace(
  {
    searchLibrary,
    getEntry: (id) => entries[id],
    getResult: ({ job }) => job.result,
    compareEntries,
    getScoresCsv: async () => new Blob([csv], { type: "text/csv" }),
  },
  "Report",
);
