/** @file Renders a video's window scores as a bar chart that fits the available width. */
import { createElement } from "./dom.js";
import {
  TARGET_LABELS,
  formatPercent,
  formatPercentagePoints,
  formatTimeRange,
  formatTimestamp,
} from "./format.js";

const MIN_SCORE_RANGE = 0.1; // Prevents the scale from exaggerating differences within the noise.
const MAX_WINDOWS_WITH_THUMBNAILS = 40;

const getMinAndMax = (values) => [Math.min(...values), Math.max(...values)];

/**
 * Return the `window` with the lowest `target` score and its `gap` to the highest, or null unless the gap
 * exceeds `margin`. Blank (unscored) and out-of-distribution windows are excluded.
 */
function findWeakestWindow(windows, target, margin) {
  const reliableWindows = windows.filter((window) => window[target] != null && !window.unfamiliar);
  const [minScore, maxScore] = getMinAndMax(reliableWindows.map((window) => window[target]));
  return margin && maxScore - minScore > margin
    ? { window: reliableWindows.find((window) => window[target] === minScore), gap: maxScore - minScore }
    : null;
}

/**
 * Create the bar chart of a result's `target` scores, and return its `element` and `setCurrentTime`. Clicking
 * a bar calls `selectWindow` with its window.
 */
export function createTimelineView({ timeline: windows, detail }, target, selectWindow) {
  const [minScore, maxScore] = getMinAndMax(
    windows.map((window) => window[target]).filter((score) => score != null),
  );
  const scoreRange = Math.max(maxScore - minScore, MIN_SCORE_RANGE);
  const weakest = findWeakestWindow(windows, target, detail[target]?.margin);
  const formatScoreLabel = (window) =>
    window[target] == null ? "blank" : formatPercent(window[target]) + (window.unfamiliar ? "?" : "");
  const describeWindow = (window) =>
    `${formatTimeRange(window)}: ${formatScoreLabel(window).replace("?", ", a guess")}`;
  const isDense = windows.length > MAX_WINDOWS_WITH_THUMBNAILS;
  const buttons = windows.map((window, windowIndex) =>
    createElement(
      "button",
      {
        type: "button",
        className:
          window === weakest?.window ? "window weakest" : window.unfamiliar ? "window unfamiliar" : "window",
        title: describeWindow(window),
        tabIndex: -1,
        style: { flexGrow: 10 * (window.end_seconds - window.start_seconds) || 1 },
        attrs: { "aria-label": describeWindow(window) },
        onclick: () => selectWindow(window),
        onkeydown: (event) => {
          const adjacentButton = buttons[windowIndex + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? NaN)];
          adjacentButton?.focus();
          adjacentButton?.click();
        },
      },
      createElement(
        "span",
        { className: "bar" },
        createElement(
          "span",
          {
            style: {
              height: formatPercent(
                1 - 0.65 * (window[target] == null ? 1 : (maxScore - window[target]) / scoreRange),
              ),
            },
          },
          !isDense && createElement("span", { className: "label" }, formatScoreLabel(window)),
        ),
      ),
      !isDense && [
        createElement("span", {
          className: "film",
          style: { backgroundImage: `url("${window.thumbnail}")` },
        }),
        createElement("span", { className: "label soft" }, formatTimestamp(window.start_seconds)),
      ],
    ),
  );

  const currentWindowLabel = createElement("span", { className: "soft" });
  const selectWeakestWindow = (event) => {
    event.preventDefault();
    selectWindow(weakest.window);
  };
  const note = createElement(
    "p",
    {},
    currentWindowLabel,
    weakest && [
      " ",
      createElement(
        "a",
        { href: location.hash, onclick: selectWeakestWindow },
        `Weakest: ${formatTimeRange(weakest.window)}`,
      ),
      `, ${formatPercentagePoints(weakest.gap)} below the best.`,
    ],
    windows.some((window) => formatScoreLabel(window).endsWith("?")) &&
      createElement(
        "span",
        { className: "soft" },
        " A grey window is a guess: it is unlike the training data.",
      ),
  );
  let currentIndex = null;

  /** Mark the window that contains `seconds` as current, and return it. */
  function setCurrentTime(seconds) {
    const windowIndex = Math.max(
      0,
      windows.findLastIndex((window) => window.start_seconds <= seconds + 0.002),
    );
    if (windowIndex !== currentIndex) {
      for (const index of [currentIndex ?? windowIndex, windowIndex]) {
        buttons[index].setAttribute("aria-current", index === windowIndex);
        buttons[index].tabIndex = index === windowIndex ? 0 : -1;
      }
      currentWindowLabel.textContent = `${TARGET_LABELS[target]}, ${describeWindow(windows[windowIndex])}.`;
      currentIndex = windowIndex;
    }
    return windows[windowIndex];
  }

  return {
    setCurrentTime,
    element: [createElement("div", { className: isDense ? "timeline dense" : "timeline" }, buttons), note],
  };
}
