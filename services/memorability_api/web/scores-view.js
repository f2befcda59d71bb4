/** @file Renders the short-term and long-term scores and their uncertainty. */
import { createElement } from "./dom.js";
import {
  TARGET_LABELS,
  formatCount,
  formatModelName,
  formatPercent,
  formatPercentagePoints,
} from "./format.js";

const formatOrdinal = (rank) =>
  rank.toLocaleString("en") +
  { one: "st", two: "nd", few: "rd", other: "th" }[
    new Intl.PluralRules("en", { type: "ordinal" }).select(rank)
  ];

/** Render the score of `result` for `target`, with its interval, percentile and library `rank`. */
function renderScore(result, target, rank) {
  if (result[target] == null) {
    const reason = Object.keys(result.detail).length ? "This model did not learn it." : "No score.";
    return createElement(
      "section",
      { className: "score" },
      createElement("h3", {}, TARGET_LABELS[target]),
      createElement("p", { className: "soft" }, reason),
    );
  }
  const { interval, percentile, reference } = result.detail[target];
  return createElement(
    "section",
    { className: "score" },
    createElement("h3", {}, TARGET_LABELS[target]),
    createElement(
      "p",
      {},
      createElement("strong", { className: "figure" }, formatPercent(result[target])),
      " should recognise it",
    ),
    interval && [
      createElement(
        "div",
        { className: "scale", attrs: { "aria-hidden": true } },
        createElement("span", {
          className: "range",
          style: { left: formatPercent(interval[0], 1), width: formatPercent(interval[1] - interval[0], 1) },
        }),
        createElement("span", { className: "point", style: { left: formatPercent(result[target], 1) } }),
      ),
      createElement(
        "p",
        { className: "remark" },
        `Likely ${formatPercent(interval[0])} to ${formatPercent(interval[1])}`,
      ),
    ],
    rank?.of > 1 &&
      createElement(
        "p",
        { className: "remark rank" },
        `${formatOrdinal(rank.place)} of your ${formatCount(rank.of, "video")}`,
      ),
    percentile != null &&
      createElement(
        "p",
        { className: "remark soft" },
        `Higher than ${Math.round(percentile)}% of ${reference}`,
      ),
  );
}

export const renderScores = (result, ranks) =>
  Object.keys(TARGET_LABELS).map((target) => renderScore(result, target, ranks[target]));

/**
 * Return the text that explains a result's margins and intervals, or that they do not apply to
 * out-of-distribution input.
 */
function describeUncertainty({ detail, unfamiliar: isOutOfDistribution }) {
  if (isOutOfDistribution)
    return "Not far. This is unlike what the model learned from, so its measured error does not apply.";
  const formatTarget = (target) => TARGET_LABELS[target].toLowerCase();
  const [targetsWithMargin, targetsWithoutMargin] = [true, false].map((hasMargin) =>
    Object.keys(detail).filter((target) => Boolean(detail[target].margin) === hasMargin),
  );
  const marginsText = targetsWithMargin
    .map((target) => `${formatPercentagePoints(detail[target].margin)} (${formatTarget(target)})`)
    .join(" or ");
  return [
    marginsText &&
      `Trust only a clear lead. In tests, a lead of ${marginsText} was right three times in four. A smaller one is too close to call.`,
    Object.values(detail).some(({ interval }) => interval) &&
      "The likely range held the measured score 80% of the time.",
    targetsWithoutMargin.length &&
      `This model cannot rank input of this kind for ${targetsWithoutMargin.map(formatTarget).join(" or ")}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

/**
 * Render the uncertainty of `result`, and the inputs and model that produced it. Return null if it has no
 * scores. `isRanked` adds a note on which videos the rank includes.
 */
export function renderReliability(result, caption, models, isRanked) {
  if (!Object.keys(result.detail).length) return null;
  const frameCount = result.sampled_seconds.length;
  const hasCaption = caption && !result.warnings.some(({ code }) => code === "caption_mismatch");
  const inputsText = [frameCount && formatCount(frameCount, "frame"), hasCaption && "the caption"]
    .filter(Boolean)
    .join(" and ");
  return [
    createElement("h3", {}, "How far to trust this"),
    createElement("p", {}, describeUncertainty(result)),
    createElement(
      "p",
      { className: "soft" },
      "Scored ",
      inputsText && `from ${inputsText} `,
      `by the model “${formatModelName(models, result.model_id)}”. `,
      models.find(({ id }) => id === result.model_id)?.description,
    ),
    isRanked &&
      createElement("p", { className: "soft" }, "Its rank counts only the videos that this model scored."),
  ];
}
