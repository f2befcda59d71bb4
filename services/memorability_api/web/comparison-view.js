/** @file Renders a comparison that the service computed. */
import { createElement } from "./dom.js";
import { TARGET_LABELS, formatPercent } from "./format.js";
import { renderThumbnail } from "./library-view.js";
import { buildLocationHash } from "./state.js";

/**
 * Format the probability that video `name` wins `pair`, clamped to 1-99%, or return the pair's headline if it
 * has no probability.
 */
function formatWinProbability(pair, name) {
  return pair.chance == null
    ? pair.headline
    : formatPercent(Math.min(0.99, Math.max(0.01, pair.first === name ? pair.chance : 1 - pair.chance))) +
        (pair.call === "too_close" ? ", too close to call" : "");
}

/** Render the headline for `target`, and the ranking if there are more than two `entries`. */
function renderTargetComparison(target, { pairs, ranking }, entries) {
  const [targetPairs, rankedNames] = [pairs.filter((pair) => pair.target === target), ranking[target]];
  const pairsByNames = new Map(
    targetPairs.map((pair) => [JSON.stringify([pair.first, pair.second].sort()), pair]),
  );
  const getPair = (...pairNames) => pairsByNames.get(JSON.stringify(pairNames.sort()));
  const headlinePair =
    getPair(...rankedNames.slice(0, 2)) ??
    targetPairs.find(({ call }) => ["different_models", "cannot_rank"].includes(call)) ??
    targetPairs[0];
  const unrankedEntries = entries.filter(({ name }) => !rankedNames.includes(name));
  const renderRankingRow = (name, index) => {
    const entry = entries.find((candidate) => candidate.name === name);
    return createElement(
      "li",
      {},
      createElement("span", { className: "soft" }, index + 1),
      renderThumbnail(entry),
      createElement(
        "div",
        {},
        createElement("a", { href: buildLocationHash({ openIds: [entry.id] }) }, name),
        rankedNames[index + 1] &&
          createElement(
            "div",
            { className: "remark soft" },
            `Chance against the next: ${formatWinProbability(getPair(name, rankedNames[index + 1]), name)}`,
          ),
      ),
      createElement("strong", {}, formatPercent(entry.job.result[target], 1)),
    );
  };
  return createElement(
    "div",
    {},
    createElement("h3", {}, TARGET_LABELS[target]),
    createElement("p", { className: "call" }, headlinePair.headline),
    createElement("p", { className: "soft" }, headlinePair.reason),
    entries.length > 2 &&
      rankedNames.length > 1 && [
        createElement("ol", { className: "ranking" }, rankedNames.map(renderRankingRow)),
        unrankedEntries.map(({ name }) =>
          createElement(
            "p",
            { className: "remark soft" },
            `Not ranked: ${name}. ${getPair(name, rankedNames[0]).reason}`,
          ),
        ),
        createElement(
          "details",
          { className: "remark" },
          createElement("summary", {}, "Every pair's chance"),
          createElement(
            "ul",
            {},
            rankedNames.flatMap((name, index) =>
              rankedNames
                .slice(index + 1)
                .map((lowerRankedName) =>
                  createElement(
                    "li",
                    {},
                    `${name} over ${lowerRankedName}: ${formatWinProbability(getPair(name, lowerRankedName), name)}`,
                  ),
                ),
            ),
          ),
        ),
      ],
  );
}

/** Render `comparison` for each target, or a placeholder while it is null. */
export function renderComparison(comparison, entries) {
  if (!comparison)
    return createElement("p", { className: "soft" }, "The comparison comes when all are scored.");
  return Object.keys(TARGET_LABELS).map((target) => renderTargetComparison(target, comparison, entries));
}
