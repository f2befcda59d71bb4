/** @file The library table, with search, sorting, pagination and selection. */
import {
  createButton,
  createElement,
  createViewCache,
  getElementById,
  reconcileChildren,
  renderIfChanged,
  saveFile,
} from "./dom.js";
import {
  JOB_STATUS_LABELS,
  TARGET_LABELS,
  formatCount,
  formatDateTime,
  formatDuration,
  formatModelName,
  formatPercent,
} from "./format.js";
import { PAGE_SIZE, buildLocationHash, openEntries, state, updateState } from "./state.js";

const SEARCH_DEBOUNCE_MS = 200;

export function renderThumbnail({ thumbnail_url: thumbnailUrl }) {
  return createElement(
    "span",
    { className: "thumbnail" },
    thumbnailUrl &&
      createElement("img", {
        src: thumbnailUrl,
        alt: "",
        loading: "lazy",
        onerror: ({ target }) => target.remove(),
      }),
  );
}

/**
 * Render a Cancel button if `entry` has open jobs, and a Delete button otherwise. Return null if `source` is
 * read-only.
 */
export function renderCancelOrDeleteButton(entry, { source, runAction }, elementId) {
  if (!source.deleteJob) return null;
  if (entry.open_jobs.length)
    return createButton("Cancel", () => runAction(() => source.cancelJobs(entry)), {
      id: elementId,
      attrs: { "aria-label": `Cancel ${entry.name}` },
    });
  return createButton(
    "Delete",
    () =>
      confirm(`Delete ${entry.name} and its result, for good?`) &&
      runAction(async () => {
        await source.deleteJob(entry);
        state.selectedIds.delete(entry.id);
        if (state.openIds.includes(entry.id))
          location.replace(
            buildLocationHash({ openIds: state.openIds.filter((openId) => openId !== entry.id) }),
          );
      }),
    { id: elementId, attrs: { "aria-label": `Delete ${entry.name}` } },
  );
}

/** Render the table cell with the score and margin of `result` for `target`. */
function renderScoreCell(result, target) {
  const margin = result?.detail[target]?.margin;
  return createElement(
    "td",
    { className: `number ${target}`, attrs: { "data-label": TARGET_LABELS[target] } },
    result?.[target] == null
      ? "–"
      : [
          createElement("strong", {}, formatPercent(result[target], 1), result.unfamiliar && "?"),
          createElement(
            "div",
            { className: "remark soft" },
            result.unfamiliar ? "a guess" : margin ? `margin ${Math.round(100 * margin)}` : "no margin",
          ),
        ],
  );
}

/** Render the cells of the table row for the library `entry`. */
function renderRowCells(entry, actions) {
  const { id, name, job, open_jobs: openJobIds } = entry;
  const { result } = job;
  const toggleSelection = ({ target }) => {
    target.checked ? state.selectedIds.add(id) : state.selectedIds.delete(id);
    updateState();
  };
  const warning = result?.warnings.find(({ code }) => code !== "unfamiliar_input");
  const statusText =
    job.error?.message ??
    (result ? (openJobIds.length ? "Scoring again…" : warning?.message) : JOB_STATUS_LABELS[job.status]);
  return [
    createElement(
      "td",
      { className: "tick" },
      createElement("input", {
        id: `tick-${id}`,
        type: "checkbox",
        disabled: !result,
        onchange: toggleSelection,
        attrs: { "aria-label": `Compare ${name}` },
      }),
    ),
    createElement("td", { className: "picture" }, renderThumbnail(entry)),
    createElement(
      "td",
      { className: "video" },
      createElement("a", { id: `open-${id}` }, name),
      job.caption && createElement("div", { className: "remark one-line", title: job.caption }, job.caption),
      statusText && createElement("div", { className: job.error ? "remark bad" : "remark soft" }, statusText),
    ),
    createElement("td", { className: "length soft" }, result && formatDuration(result)),
    createElement(
      "td",
      { className: "model soft" },
      result ? formatModelName(state.library.models, result.model_id) : job.model,
    ),
    createElement("td", { className: "added soft" }, entry.added_at && formatDateTime(entry.added_at)),
    Object.keys(TARGET_LABELS).map((target) => renderScoreCell(result, target)),
    createElement("td", { className: "end" }, renderCancelOrDeleteButton(entry, actions, `end-${id}`)),
  ];
}

/** Render the header of `column`, whose button calls `updateQuery` with the next sort order. */
function renderSortableHeader(column, label, updateQuery) {
  const order = state.query.sort === column ? state.query.order : "none";
  const nextOrder = {
    ascending: "descending",
    descending: "ascending",
    none: column === "video" ? "ascending" : "descending",
  }[order];
  return createElement(
    "th",
    { className: column in TARGET_LABELS ? "number" : column, attrs: { "aria-sort": order } },
    createButton(label, () => updateQuery({ sort: column, order: nextOrder }), { id: `sort-${column}` }),
  );
}

/** Render the Previous and Next buttons, or return false if all matches fit on one page. */
function renderPagination(updateQuery) {
  const [{ offset }, { found: matchCount, entries }] = [state.query, state.library];
  const createPageButton = (label, offsetDelta, disabled) =>
    createButton(
      label,
      async () => {
        await updateQuery({ offset: Math.max(0, offset + offsetDelta) });
        getElementById("library-title").focus();
      },
      { disabled },
    );
  return (
    matchCount > PAGE_SIZE && [
      createElement(
        "p",
        { className: "soft" },
        `${offset + 1} to ${offset + entries.length} of ${matchCount.toLocaleString("en")}`,
      ),
      createPageButton("Previous", -PAGE_SIZE, !offset),
      createPageButton("Next", PAGE_SIZE, offset + PAGE_SIZE >= matchCount),
    ]
  );
}

/** Create the library table for the workspace `actions`. The returned `render` updates it from `state`. */
export function createLibraryView(actions) {
  const { source, runAction, updateQuery } = actions;
  const getRows = createViewCache(() => createElement("tr"));
  let debounceTimer;
  const searchInput = createElement("input", {
    id: "search",
    type: "search",
    maxLength: 200,
    placeholder: "Search",
    attrs: { "aria-label": "Search names and captions" },
  });
  searchInput.oninput = () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => updateQuery({ search: searchInput.value }), SEARCH_DEBOUNCE_MS);
  };
  const title = createElement("h2", { id: "library-title", tabIndex: -1 });
  const pendingStatus = createElement("p", { className: "soft", attrs: { role: "status" } });
  const [headerRow, tableBody, pagination, selectionBar] = [
    createElement("tr"),
    createElement("tbody"),
    createElement("div", { className: "line" }),
    createElement("div", { className: "line ticks" }),
  ];
  const csvButton = createButton("Download CSV", () =>
    runAction(async () => saveFile("scores.csv", await source.getScoresCsv(state.query))),
  );
  const noMatchesMessage = createElement("p", { className: "none soft" }, "Nothing matches that search.");
  const children = [
    createElement(
      "div",
      { className: "line tools" },
      createElement("div", {}, title, pendingStatus),
      searchInput,
      csvButton,
    ),
    createElement("table", {}, createElement("thead", {}, headerRow), tableBody),
    noMatchesMessage,
    pagination,
    createElement(
      "p",
      { className: "remark soft" },
      "Two scores closer than their margin, in points, are too close to call. Compare scores only within one model.",
    ),
    selectionBar,
  ];

  /**
   * Update the table body to `entries`. Rows are grouped by model when sorted by a score and there are
   * several `models`.
   */
  function renderRows({ entries, models }) {
    const isGroupedByModel = state.query.sort in TARGET_LABELS && models.length > 1;
    const getModelId = (entry) =>
      entry?.job.result?.[state.query.sort] == null ? null : entry.job.result.model_id;
    const formatGroupLabel = (id) => (id ? `Scored by ${formatModelName(models, id)}` : "No score");
    reconcileChildren(
      tableBody,
      getRows(entries.map(({ id }) => id)).map((row, index) => {
        const entry = entries[index];
        renderIfChanged(row, [entry.name, entry.job, entry.open_jobs, models.length], () =>
          renderRowCells(entry, actions),
        );
        row.classList.toggle("shown", state.openIds.includes(entry.id));
        row.querySelector("a").href = buildLocationHash({ openIds: [entry.id] });
        row.querySelector("input").checked = state.selectedIds.has(entry.id);
        const startsGroup =
          isGroupedByModel && (!index || getModelId(entry) !== getModelId(entries[index - 1]));
        return [
          startsGroup &&
            createElement(
              "tr",
              { className: "group" },
              createElement("th", { colSpan: 9 }, formatGroupLabel(getModelId(entry))),
            ),
          row,
        ];
      }),
    );
  }

  function render() {
    const { library, query, selectedIds } = state;
    getElementById("library").hidden = library ? !library.total : Boolean(state.refreshError);
    if (!library) return;
    reconcileChildren(getElementById("library"), children);
    if (document.activeElement !== searchInput) searchInput.value = query.search;
    title.textContent =
      (library.found < library.total ? `${library.found.toLocaleString("en")} of ` : "") +
      formatCount(library.total, "video");
    pendingStatus.textContent = library.open ? `${library.open.toLocaleString("en")} still to score` : "";
    noMatchesMessage.hidden = library.found > 0;
    renderIfChanged(headerRow, [query.sort, query.order], () => [
      createElement("td", { colSpan: 2 }),
      renderSortableHeader("video", "Video", updateQuery),
      renderSortableHeader("length", "Length", updateQuery),
      createElement("th", { className: "model" }, "Model"),
      source.deleteJob ? renderSortableHeader("added", "Added", updateQuery) : createElement("td"),
      Object.entries(TARGET_LABELS).map(([target, label]) =>
        renderSortableHeader(target, label, updateQuery),
      ),
      createElement("td"),
    ]);
    renderRows(library);
    renderIfChanged(pagination, [query.offset, library.found], () => renderPagination(updateQuery));
    selectionBar.hidden =
      !selectedIds.size || (selectedIds.size > 1 && String([...selectedIds]) === String(state.openIds));
    renderIfChanged(selectionBar, selectedIds.size, () => [
      createElement(
        "p",
        {},
        `${selectedIds.size} ticked`,
        selectedIds.size < 2 && ". Tick another to compare.",
      ),
      createButton("Clear", () => updateState({ selectedIds: new Set() })),
      createButton("Compare", () => openEntries([...state.selectedIds]), {
        id: "compare",
        className: "primary",
        disabled: selectedIds.size < 2,
      }),
    ]);
  }

  return { render };
}
