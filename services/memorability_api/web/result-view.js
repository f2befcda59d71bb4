/**
 * @file The card for one video: caption, scores, player and downloads. Each section re-renders only when its
 * data changes.
 */
import { createButton, createElement, renderIfChanged } from "./dom.js";
import { renderDownloads } from "./downloads-view.js";
import { JOB_STATUS_LABELS } from "./format.js";
import { renderCancelOrDeleteButton } from "./library-view.js";
import { renderPlayer } from "./player.js";
import { renderReliability, renderScores } from "./scores-view.js";
import { state } from "./state.js";

/**
 * Create a form that submits a changed caption to `reviseJob`. Return a function that updates the form from
 * `getEntry()` and returns its element.
 */
function createCaptionForm(getEntry, reviseJob) {
  const input = createElement("textarea", {
    rows: 1,
    maxLength: 20_000,
    placeholder: "Add a caption",
    attrs: { "aria-label": "Caption" },
  });
  const saveButton = createElement("button", { hidden: true }, "Score with this caption");
  const form = createElement("form", { className: "line caption" }, input, saveButton);
  let savedCaption = "";
  input.oninput = () => (saveButton.hidden = input.value === savedCaption);
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    input.focus();
    saveButton.hidden = true;
    if (input.value !== savedCaption) reviseJob({ caption: input.value }).then(input.oninput);
  };
  return () => {
    const caption = getEntry().job.caption ?? "";
    if (input.value === savedCaption) input.value = caption; // Never overwrite an unsaved edit.
    savedCaption = caption;
    if (input.value.trim() === savedCaption) saveButton.hidden = true;
    return form;
  };
}

/**
 * Create the card for the library entry `id`. The returned `render` updates it from `state` and returns its
 * element.
 */
export function createResultView(id, actions) {
  const { source, runAction, refreshState } = actions;
  // Cache the entry, because a download or player event may complete after the view has closed.
  let lastEntry;
  const getEntry = () => (lastEntry = state.detailsById.get(id)?.entry ?? lastEntry);
  const reviseJob = (changes) =>
    runAction(async () => {
      const newestJobId = [getEntry().job.id, ...getEntry().open_jobs].sort().at(-1);
      const job = await source.reviseJob(newestJobId, changes);
      await refreshState();
      await source.waitForJob(job);
    });
  const renderCaptionForm = source.reviseJob ? createCaptionForm(getEntry, reviseJob) : () => null;
  const title = createElement("h2", { tabIndex: -1 });
  const [actionSection, noticesSection, scoresSection, playerSection, reliabilitySection, downloadsSection] =
    ["end", "notices", "scores", "player", "trust", "downloads"].map((className) =>
      createElement("div", { className }),
    );
  const progressSection = createElement("p", { className: "line", attrs: { role: "status" } });
  const card = createElement(
    "article",
    { className: "card result" },
    createElement("div", { className: "line" }, title, actionSection),
    renderCaptionForm(),
    progressSection,
    noticesSection,
    createElement(
      "div",
      { className: "body" },
      scoresSection,
      playerSection,
      reliabilitySection,
      downloadsSection,
    ),
  );

  function render() {
    const [entry, { result }] = [getEntry(), state.detailsById.get(id)];
    const { job, name, open_jobs: openJobIds } = entry;
    const hasFrames = result?.duration_seconds != null;
    const windowBoundaries = result?.timeline?.map(({ end_seconds, shot }) => [end_seconds, shot]);
    title.textContent = name;
    renderCaptionForm();
    renderIfChanged(actionSection, [name, openJobIds], () =>
      renderCancelOrDeleteButton(entry, actions, `end-opened-${id}`),
    );
    renderIfChanged(progressSection, [job.status, openJobIds.length], () =>
      openJobIds.length
        ? [createElement("progress"), result ? "Scoring again…" : JOB_STATUS_LABELS[job.status]]
        : job.status === "cancelled" && JOB_STATUS_LABELS.cancelled,
    );
    renderIfChanged(noticesSection, [job.id, job.status, Boolean(result)], () => [
      !source.reviseJob && job.caption && createElement("p", { className: "caption soft" }, job.caption),
      job.error &&
        createElement("p", { className: "notice bad", attrs: { role: "alert" } }, job.error.message),
      job.status === "cancelled" && source.reviseJob && createButton("Score it", () => reviseJob({})),
      result?.warnings.map((warning) => createElement("p", { className: "notice" }, warning.message)),
    ]);
    renderIfChanged(
      scoresSection,
      [result && job.id, entry.ranks],
      () => result && renderScores(result, entry.ranks),
    );
    renderIfChanged(
      playerSection,
      [hasFrames, windowBoundaries],
      () => hasFrames && renderPlayer(getEntry, result, source),
    );
    const [{ models }, isRanked] = [
      state.library,
      Object.values(entry.ranks).some(({ of: rankedCount }) => rankedCount > 1),
    ];
    renderIfChanged(
      reliabilitySection,
      [result && job.id, models.length, isRanked],
      () => result && renderReliability(result, job.caption, models, isRanked),
    );
    renderIfChanged(
      downloadsSection,
      [hasFrames, windowBoundaries],
      () => hasFrames && source.createHighlight && renderDownloads(getEntry, result, source, reviseJob),
    );
    return card;
  }

  return { render };
}
