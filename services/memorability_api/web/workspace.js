/** @file Synchronizes `state` with the URL fragment and a data source, and renders it. */
import { createDetailView } from "./detail-view.js";
import { getElementById, reconcileChildren, showErrorBanner } from "./dom.js";
import { createLibraryView } from "./library-view.js";
import {
  PAGE_SIZE,
  addStateListener,
  buildLocationHash,
  parseLocationHash,
  state,
  updateState,
} from "./state.js";

/**
 * Render the library and detail views from the data `source`, with `defaultTitle` as the page title while no
 * entry is open. Return the workspace actions, and `initialLoad`, which resolves after the first refresh.
 */
export function startWorkspace(source, defaultTitle) {
  let [lastRequestedSequence, lastRenderedSequence] = [0, 0];

  /**
   * Return `{ entry, result }` for `id`, or null if it was deleted. An uncached result is fetched only if
   * `needsFullResult` is true.
   */
  async function loadEntryDetails(id, needsFullResult) {
    const entry = await source.getEntry(id);
    const cachedDetails = state.detailsById.get(id);
    const isCacheValid = cachedDetails?.result && cachedDetails.entry.job.id === entry?.job.id;
    return (
      entry && {
        entry,
        result: isCacheValid
          ? cachedDetails.result
          : needsFullResult && entry.job.result
            ? await source.getResult(entry)
            : null,
      }
    );
  }

  /**
   * Return the comparison of the entries in `detailsById`, or null if there are fewer than two or any is
   * still being scored. The previous comparison is reused while its `cacheKey` matches.
   */
  async function loadComparison(detailsById) {
    const entries = [...detailsById.values()].filter(Boolean).map(({ entry }) => entry);
    if (entries.length < 2 || entries.some(({ job }) => ["queued", "running"].includes(job.status)))
      return null;
    const cacheKey = JSON.stringify(entries.map(({ name, job }) => [name, job.id]));
    return cacheKey === state.comparison?.cacheKey
      ? state.comparison
      : { cacheKey, ...(await source.compareEntries(entries)) };
  }

  /**
   * If `library.total` has decreased, deselect the entries that no longer exist. Each is fetched, because
   * another client may have deleted an entry that is not on the current page.
   */
  async function deselectDeletedEntries(library) {
    const hasShrunk = library.total < state.library?.total;
    await Promise.all(
      [...(hasShrunk ? state.selectedIds : [])].map(
        async (id) => (await source.getEntry(id)) || state.selectedIds.delete(id),
      ),
    );
  }

  /**
   * Reload the library page, open entries and comparison. Discard stale responses, and store a failure in
   * `state.refreshError`.
   */
  async function refreshState() {
    const [sequence, { openIds, query }] = [++lastRequestedSequence, state];
    const isStale = () =>
      sequence < lastRenderedSequence || openIds !== state.openIds || query !== state.query;
    try {
      const [library, ...entryDetails] = await Promise.all([
        source.searchLibrary({ ...query, limit: PAGE_SIZE }),
        ...openIds.map((id) => loadEntryDetails(id, openIds.length <= 2)),
      ]);
      const detailsById = new Map(openIds.map((id, index) => [id, entryDetails[index]]));
      const [comparison] = await Promise.all([loadComparison(detailsById), deselectDeletedEntries(library)]);
      if (isStale()) return;
      lastRenderedSequence = sequence;
      if (query.offset && !library.entries.length)
        return await updateQuery({
          offset: Math.max(0, library.found - 1 - ((library.found - 1) % PAGE_SIZE)),
        });
      updateState({ library, detailsById, comparison, refreshError: null });
    } catch (refreshError) {
      if (!isStale()) updateState({ refreshError });
    }
  }

  /** Merge `changes` into the library query, resetting `offset` unless it is in `changes`, and refresh. */
  function updateQuery(changes) {
    updateState({ query: { ...state.query, offset: 0, ...changes } });
    history.replaceState(null, "", buildLocationHash({}));
    return refreshState();
  }

  /** Await `action`, store any failure in `state.actionError`, and refresh. */
  async function runAction(action) {
    updateState({ actionError: null });
    await action().catch((actionError) => updateState({ actionError }));
    await refreshState();
  }

  /** Load the view that the URL fragment encodes, and move focus to it. */
  async function handleHashChange() {
    const previousOpenIds = state.openIds;
    updateState({ ...parseLocationHash(), comparison: null, actionError: null });
    if (state.openIds.length) scrollTo(0, 0);
    await refreshState();
    if (state.openIds.length) getElementById("view").querySelector("h2")?.focus({ preventScroll: true });
    else if (previousOpenIds.length)
      (getElementById(`open-${previousOpenIds[0]}`) ?? getElementById("library-title"))?.focus();
  }

  const actions = { source, runAction, updateQuery, refreshState };
  const [detailView, libraryView] = [createDetailView(actions), createLibraryView(actions)];
  addStateListener(() => {
    const { title, cards } = detailView.render();
    reconcileChildren(getElementById("view"), cards);
    libraryView.render();
    showErrorBanner(state.actionError ?? state.refreshError);
    document.title = `${title ?? defaultTitle} · memorability`;
  });
  addEventListener("hashchange", handleHashChange);
  return { ...actions, initialLoad: handleHashChange() };
}
