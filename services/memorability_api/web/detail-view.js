/** @file The section above the library that shows the result or comparison selected by the URL. */
import { renderComparison } from "./comparison-view.js";
import { createElement, createViewCache, reconcileChildren, renderIfChanged } from "./dom.js";
import { formatCount } from "./format.js";
import { createResultView } from "./result-view.js";
import { buildLocationHash, state } from "./state.js";

/**
 * Create the detail section for the workspace `actions`. The returned `render` updates it from `state`, and
 * returns the page `title` and the `cards` to display.
 */
export function createDetailView(actions) {
  const getResultViews = createViewCache((id) => createResultView(id, actions));
  const backLink = createElement("a", { className: "back" }, "← All videos");
  const [deletedNotice, comparisonCard, resultsContainer] = [
    createElement("p", { className: "notice", attrs: { role: "status" } }),
    createElement("section", { className: "card comparison" }),
    createElement("div"),
  ];
  const title = createElement("h2", { tabIndex: -1 });
  const comparisonBody = createElement("div", { className: "verdicts" });
  comparisonCard.append(title, comparisonBody);

  function render() {
    const loadedIds = state.openIds.filter((id) => state.detailsById.has(id));
    const entries = loadedIds.map((id) => state.detailsById.get(id)?.entry).filter(Boolean);
    const views = getResultViews(state.openIds.length <= 2 ? entries.map(({ id }) => id) : []);
    const isComparison = entries.length > 1;
    backLink.href = buildLocationHash({ openIds: [] });
    deletedNotice.textContent =
      state.openIds.length > 1
        ? `Left out, as deleted: ${formatCount(loadedIds.length - entries.length, "video")}.`
        : "This video has been deleted.";
    title.textContent =
      entries.length > 2 ? `${entries.length} videos compared` : entries.map(({ name }) => name).join(" or ");
    if (isComparison)
      renderIfChanged(comparisonBody, [state.comparison?.cacheKey, entries.map(({ id }) => id)], () =>
        renderComparison(state.comparison, entries),
      );
    resultsContainer.className = views.length === 2 ? "pair" : "";
    reconcileChildren(
      resultsContainer,
      views.map((view) => view.render()),
    );
    return {
      title: entries.length ? title.textContent : null,
      cards: state.openIds.length > 0 && [
        backLink,
        entries.length < loadedIds.length && deletedNotice,
        isComparison && comparisonCard,
        resultsContainer,
      ],
    };
  }

  return { render };
}
