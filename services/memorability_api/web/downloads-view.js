/** @file Download controls for a video's best frame, highlight and timeline. */
import { createButton, createElement, saveFile, sleep } from "./dom.js";
import { formatPercent, formatTimeRange } from "./format.js";

const LIMITATIONS_NOTE =
  "This ranks moments, and does not judge order or story. Blank and unfamiliar footage is left out.";
const EDIT_LIST_NOTES = {
  installing:
    "The service is building OpenTimelineIO, which edit lists need. The first one may take a few minutes.",
  unavailable:
    "Edit lists are unavailable: this service lacks OpenTimelineIO, which needs a C++ compiler to build. Ask its operator.",
};
const POLL_INTERVAL_MS = 3000;

/**
 * Poll the `edit_lists` capability of `source` until it is "available" or `note` leaves the document. Show
 * the status in `note`, and disable `buttons` while it is "unavailable".
 */
async function pollEditListStatus(source, buttons, note) {
  let status;
  do {
    status = await source.getCapabilities().then(
      ({ edit_lists }) => edit_lists,
      () => null,
    );
    buttons.forEach((button) => (button.disabled = status === "unavailable"));
    Object.assign(note, { textContent: EDIT_LIST_NOTES[status] ?? "", hidden: !EDIT_LIST_NOTES[status] });
    await sleep(POLL_INTERVAL_MS);
  } while (status !== "available" && note.isConnected);
}

/**
 * Render the download buttons for `result`, or a button that calls `reviseJob` to add a timeline if it has no
 * shot timeline. Return null if `result` has no duration. `getEntry` returns the current library entry.
 */
export function renderDownloads(getEntry, result, source, reviseJob) {
  if (!result.duration_seconds) return null;
  const heading = createElement("h3", {}, "Best moments");
  if (result.timeline?.[0].shot == null) {
    return [
      heading,
      createElement("p", { className: "soft" }, "The best frame and the best seconds come from a timeline."),
      createElement(
        "div",
        { className: "line" },
        createElement(
          "div",
          {},
          createButton("Add a timeline", () => reviseJob({ timeline: true })),
        ),
      ),
    ];
  }
  const defaultSeconds = Math.max(1, Math.min(10, Math.round(result.duration_seconds / 2)));
  const secondsInput = createElement("input", {
    type: "number",
    min: 0.5,
    max: 300,
    step: "any",
    value: defaultSeconds,
    required: true,
    attrs: { "aria-label": "Seconds to keep" },
  });
  const statusElement = createElement("p", { className: "remark", attrs: { role: "status" } });

  const createDownloadButton = (label, fileNameSuffix, fetchFile) =>
    createButton(label, async ({ target }) => {
      if (target.getAttribute("aria-busy") === "true" || !secondsInput.reportValidity()) return;
      target.setAttribute("aria-busy", true);
      statusElement.className = "remark";
      statusElement.textContent = "Preparing the file…";
      try {
        const { file, moments = [] } = await fetchFile();
        saveFile(`${getEntry().name.replace(/\.\w+$/, "")} ${fileNameSuffix}`, file);
        statusElement.textContent = moments.length
          ? `Chosen: ${moments.map((moment) => `${formatTimeRange(moment)} (${formatPercent(moment.score)})`).join(", ")}.`
          : "";
      } catch (error) {
        statusElement.className = "notice bad";
        statusElement.textContent = error.message;
      }
      target.setAttribute("aria-busy", false);
    });
  const createHighlightButtonFactory =
    (fileNameSuffix) =>
    ([label, format]) =>
      createDownloadButton(label, `${fileNameSuffix}.${format}`, () =>
        source.createHighlight(getEntry(), { format, seconds: secondsInput.valueAsNumber }),
      );
  const renderRow = (label, buttons) =>
    createElement(
      "div",
      { className: "line" },
      createElement("div", {}, label),
      createElement("div", { className: "choices" }, buttons),
    );
  const editListButtons = [
    ["OpenTimelineIO", "otio"],
    ["EDL", "edl"],
  ].map(createHighlightButtonFactory("highlight"));
  const editListNote = createElement("p", { className: "remark soft", hidden: true });
  pollEditListStatus(source, editListButtons, editListNote);
  return [
    heading,
    renderRow(
      "Best frame",
      [
        ["JPEG", "jpg"],
        ["PNG", "png"],
      ].map(createHighlightButtonFactory("best frame")),
    ),
    renderRow(
      ["Best ", secondsInput, " seconds"],
      [createHighlightButtonFactory("highlight")(["MP4", "mp4"]), editListButtons],
    ),
    editListNote,
    renderRow(
      "Every window's scores",
      createDownloadButton("CSV", "timeline.csv", async () => ({
        file: await source.getTimelineCsv(getEntry()),
      })),
    ),
    statusElement,
    createElement("p", { className: "remark soft" }, LIMITATIONS_NOTE),
  ];
}
