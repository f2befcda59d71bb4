/** @file The upload form: file selection, captions and upload progress. */
import { addSignOutListener, isChangingKey } from "./api-key.js";
import { sendRequest } from "./api.js";
import {
  createButton,
  createElement,
  createViewCache,
  getElementById,
  reconcileChildren,
  renderIfChanged,
  setChildren,
  sleep,
} from "./dom.js";
import { formatByteSize, formatCount, formatDateTime } from "./format.js";
import { addStateListener, openEntries, state, updateState } from "./state.js";
import {
  confirmAndClearUploads,
  enqueueUploads,
  filterUploadsByStatus,
  finalizeUpload,
  restoreUploads,
  sendWaitingUploads,
  stageFiles,
  updateUpload,
  withdrawUpload,
} from "./uploads.js";

const VISIBLE_STATUSES = ["staged", "waiting", "sending", "arrived", "failed", "missing"];
const STATUS_LABELS = { waiting: "Waiting", arrived: "Sent", missing: "Not sent" };

/** Return the file names of `uploads`, with a numeric suffix on each repeated name. */
function getUniqueLabels(uploads) {
  const countsByName = new Map();
  return uploads.map(({ name }) =>
    countsByName.set(name, (countsByName.get(name) ?? 0) + 1).get(name) > 1
      ? `${name} (${countsByName.get(name)})`
      : name,
  );
}

/**
 * Create the list item for `upload`. Return a function that updates it with a `label` and returns its
 * element.
 */
function createUploadRow(upload, { focusNextOrSubmit, retryUpload, refreshState }) {
  const nameElement = createElement("span", { className: "name" });
  const captionInput = createElement("input", {
    type: "text",
    maxLength: 2000,
    placeholder: "Caption (optional)",
    value: upload.caption,
    enterKeyHint: "next",
  });
  const [progressBar, statusElement, errorElement] = [
    createElement("progress"),
    createElement("span", { className: "soft" }),
    createElement("p", { className: "notice bad", attrs: { role: "alert" } }),
  ];
  const retryButton = createButton("Try again", () => retryUpload(upload));
  const removeButton = createButton("Remove", () => {
    getElementById("files").focus({ preventScroll: true });
    withdrawUpload(upload).then(refreshState, (actionError) => updateState({ actionError }));
  });
  captionInput.oninput = () => updateUpload(upload, { caption: captionInput.value, isTyping: true });
  captionInput.onfocus = () => (upload.isTyping = true);
  captionInput.onblur = async () => {
    upload.isTyping = false;
    await sleep(200); // Keep the row until the click that caused the blur has completed.
    if (upload.status === "arrived") finalizeUpload(upload).then(refreshState);
  };
  captionInput.onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    focusNextOrSubmit(row);
  };
  const metadataElement = createElement(
    "span",
    { className: "remark soft" },
    `${formatByteSize(upload.size)}, changed ${formatDateTime(upload.modified)}`,
  );
  const row = createElement(
    "li",
    {},
    createElement("div", { className: "file" }, nameElement, metadataElement),
    captionInput,
    progressBar,
    statusElement,
    retryButton,
    removeButton,
    errorElement,
  );

  return (label) => {
    nameElement.textContent = label;
    captionInput.setAttribute("aria-label", `Caption for ${label}`);
    removeButton.setAttribute("aria-label", `Remove ${label}`);
    Object.assign(progressBar, { hidden: upload.status !== "sending", value: upload.progress ?? 0 });
    Object.assign(statusElement, {
      hidden: !STATUS_LABELS[upload.status],
      textContent: STATUS_LABELS[upload.status] ?? "",
    });
    renderIfChanged(errorElement, upload.errorMessage ?? null, () => upload.errorMessage).hidden =
      !upload.errorMessage;
    retryButton.hidden = upload.status !== "failed" || !upload.file;
    captionInput.hidden = metadataElement.hidden = upload.status === "failed" && !upload.file;
    return row;
  };
}

/** Return the status line that counts sent, pending, missing and skipped uploads. It may be empty. */
function formatUploadSummary() {
  const [missingCount, sentCount, pendingCount] = [
    filterUploadsByStatus("missing"),
    filterUploadsByStatus("arrived", "done"),
    filterUploadsByStatus("waiting", "sending"),
  ].map((uploads) => uploads.length);
  const skippedText = state.skippedCount
    ? ` Left out, as sent before: ${formatCount(state.skippedCount, "file")}.`
    : "";
  if (pendingCount)
    return `Sent ${sentCount} of ${sentCount + pendingCount + missingCount}. Keep this page open.${skippedText}`;
  if (!missingCount) return skippedText;
  return (
    `${missingCount} of ${formatCount(missingCount + sentCount, "file")} ${missingCount === 1 ? "was" : "were"} not sent before the page closed. ` +
    `Choose or drop them again to finish. Any that were sent will be left out.${skippedText}`
  );
}

/** GET `path`, and retry every two seconds until the request succeeds. */
const fetchWithRetries = (path) =>
  sendRequest("GET", path).catch(() => sleep(2000).then(() => fetchWithRetries(path)));

/**
 * Attach the upload form's event handlers, and restore persisted uploads. `refreshState` reloads the library
 * after an upload completes or is removed.
 */
export function initializeUploadView(refreshState) {
  /** Send the waiting uploads. If there were at most two and the user is idle, open their results. */
  async function startUploads() {
    if (!filterUploadsByStatus("waiting").length) return;
    getElementById("sending").focus({ preventScroll: true });
    const processedUploads = await sendWaitingUploads(refreshState);
    const isUserIdle =
      !state.openIds.length &&
      !filterUploadsByStatus(...VISIBLE_STATUSES).length &&
      !document.activeElement.matches("#search");
    const jobIds = processedUploads.filter(({ status }) => status === "done").map(({ jobId }) => jobId);
    if (isUserIdle && jobIds.length && processedUploads.length <= 2) openEntries(jobIds);
  }

  /** Focus the first caption input after `row`. If there is none, submit the staged uploads, if any. */
  function focusNextOrSubmit(row) {
    const nextInput = [...getElementById("staged").querySelectorAll("input:not([hidden])")].find(
      (input) =>
        !row.contains(input) && row.compareDocumentPosition(input) & Node.DOCUMENT_POSITION_FOLLOWING,
    );
    if (nextInput) nextInput.focus();
    else if (filterUploadsByStatus("staged").length) getElementById("upload").requestSubmit();
    else getElementById("files").focus();
  }

  function retryUpload(upload) {
    enqueueUploads([upload]);
    startUploads();
  }

  function addFiles(files, directories) {
    stageFiles(files, directories);
    getElementById("upload").scrollIntoView({ block: "nearest" });
    startUploads();
  }

  const getRowRenderers = createViewCache((upload) =>
    createUploadRow(upload, { focusNextOrSubmit, retryUpload, refreshState }),
  );
  addStateListener(() => {
    const [visibleUploads, summaryText] = [filterUploadsByStatus(...VISIBLE_STATUSES), formatUploadSummary()];
    const labels = getUniqueLabels(visibleUploads);
    reconcileChildren(
      getElementById("staged"),
      getRowRenderers(visibleUploads).map((renderRow, index) => renderRow(labels[index])),
    );
    getElementById("options").hidden = !filterUploadsByStatus("staged").length;
    renderIfChanged(getElementById("sending"), summaryText, () => summaryText).className =
      filterUploadsByStatus("missing").length ? "notice" : "soft";
    getElementById("sending").hidden = !summaryText;
  });

  getElementById("upload").onsubmit = (event) => {
    event.preventDefault();
    enqueueUploads(filterUploadsByStatus("staged"), {
      model: getElementById("model").value,
      timeline: getElementById("with-timeline").checked,
    });
    startUploads();
  };
  getElementById("files").onchange = ({ target }) => {
    addFiles([...target.files]);
    target.value = "";
  };
  // Handle "dragenter" too, or a drop just as the pointer enters another element is lost.
  for (const eventType of ["dragenter", "dragover"]) {
    addEventListener(eventType, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      getElementById("drop").classList.add("over");
    });
  }
  addEventListener("dragleave", () => getElementById("drop").classList.remove("over"));
  addEventListener("drop", (event) => {
    const droppedItems = [...event.dataTransfer.items]
      .filter(({ kind }) => kind === "file")
      .map((item) => [item.getAsFile(), item.webkitGetAsEntry()?.isDirectory]);
    if (!droppedItems.length) return;
    event.preventDefault();
    getElementById("drop").classList.remove("over");
    addFiles(
      droppedItems.map(([file]) => file),
      new Set(droppedItems.filter(([, isDirectory]) => isDirectory).map(([file]) => file)),
    );
  });
  addEventListener(
    "beforeunload",
    (event) =>
      !isChangingKey() &&
      filterUploadsByStatus("staged", "waiting", "sending", "arrived").length &&
      event.preventDefault(),
  );
  addSignOutListener(confirmAndClearUploads);
  fetchWithRetries("v1/models").then((models) =>
    setChildren(
      getElementById("model"),
      models.map(({ name }) => createElement("option", { value: name }, name)),
    ),
  );
  fetchWithRetries("v1/key")
    .then(({ fingerprint }) => restoreUploads(fingerprint))
    .then(refreshState);
}
