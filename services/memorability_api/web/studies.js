/**
 * @file Entry point of the study dashboard. It polls and shows the study list, or the study in the URL
 * fragment.
 */
import { sendRequest } from "./api.js";
import {
  createButton,
  createElement,
  getElementById,
  saveFile,
  setChildren,
  showErrorBanner,
} from "./dom.js";
import {
  renderCard,
  renderNote,
  renderParticipantsCard,
  renderSessionCard,
  renderSummaryCard,
  renderTable,
  renderVersionsCard,
  renderVideosCard,
} from "./study-views.js";

const REFRESH_INTERVAL_MS = 20_000;
const getStudyPath = () => `v1/studies/${encodeURIComponent(location.hash.slice(1))}`;
let lastRenderedJson = null;

/** Await `action`, then show its error in the error banner, or clear the banner if it succeeded. */
async function runAction(action) {
  try {
    await action();
    showErrorBanner(null);
  } catch (error) {
    showErrorBanner(error);
  }
}

async function downloadStudyFile(fileName) {
  saveFile(fileName, await sendRequest("GET", `${getStudyPath()}/${fileName}`, { type: "blob" }));
}

async function deleteParticipant(id) {
  if (!confirm(`Delete the participant ${id} and their answers, for good?`)) return;
  await sendRequest("DELETE", `${getStudyPath()}/participants/${id}`);
  await refreshPage();
}

async function deleteStudy(study) {
  if (!confirm(`Delete “${study.name}” with its clips and every answer, for good?`)) return;
  await sendRequest("DELETE", getStudyPath());
  location.hash = "";
}

/** Render all cards for a study's `report`. */
function renderStudyCards(report) {
  const createActionButton = (label, action, className = "") =>
    createButton(label, () => runAction(action), { className });
  const shouldClose = report.study.status !== "closed";
  return [
    renderSummaryCard(report, [
      createActionButton("Download labels", () => downloadStudyFile("labels.csv"), "primary"),
      createActionButton("Download trials", () => downloadStudyFile("trials.csv")),
      createActionButton(shouldClose ? "Close the study" : "Open it again", () =>
        sendRequest("PATCH", getStudyPath(), { json: { closed: shouldClose } }).then(refreshPage),
      ),
      createActionButton("Delete the study", () => deleteStudy(report.study), "bad"),
    ]),
    createElement(
      "div",
      { className: "pair" },
      Object.keys(report.fewest_viewers).map((target, sessionIndex) =>
        renderSessionCard(report, target, sessionIndex),
      ),
    ),
    renderVersionsCard(report),
    renderVideosCard(report),
    renderParticipantsCard(report, (id) => runAction(() => deleteParticipant(id))),
  ];
}

function renderStudyListCard(studies) {
  return renderCard(
    createElement("h2", {}, "Studies"),
    studies.length
      ? renderTable(
          ["Name", "State", "Targets", "Created"],
          studies.map(({ id, name, status, targets, created_at: createdAt }) => [
            createElement("a", { href: `#${id}` }, name),
            status,
            targets,
            new Date(createdAt).toLocaleDateString(),
          ]),
        )
      : renderNote(
          "There is none yet. To measure a folder of videos on people, run ",
          createElement("code", {}, "memorability study create FOLDER"),
          ".",
        ),
  );
}

/**
 * Fetch and render the study or list for the URL fragment. Discard the response if the fragment has changed.
 */
async function refreshPage() {
  const requestedHash = location.hash;
  const responseBody = await sendRequest("GET", requestedHash ? `${getStudyPath()}/report` : "v1/studies");
  // Skip unchanged data, because re-rendering would reset focus and text selection.
  if (
    requestedHash !== location.hash ||
    lastRenderedJson === (lastRenderedJson = JSON.stringify(responseBody))
  )
    return;
  document.title = `${responseBody.study?.name ?? "Studies"} · memorability`;
  setChildren(
    getElementById("view"),
    requestedHash ? renderStudyCards(responseBody) : renderStudyListCard(responseBody),
  );
}

/** Refresh every `REFRESH_INTERVAL_MS`. After the first render, skip refreshes while the tab is hidden. */
async function pollForUpdates() {
  if (!document.hidden || !lastRenderedJson) await runAction(refreshPage);
  setTimeout(pollForUpdates, REFRESH_INTERVAL_MS);
}

addEventListener("hashchange", () => runAction(refreshPage));
pollForUpdates();
