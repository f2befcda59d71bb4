/**
 * @file Sequential upload queue. Unfinished uploads are persisted in `localStorage`, so that they can be
 * listed after a reload.
 * An upload's status advances through "staged", "waiting", "sending", "arrived" and "done". It may also be
 * "failed", "missing" (its `File` was lost in a reload) or "withdrawn".
 */
import { ignoreNotFound, sendRequest } from "./api.js";
import { generateRandomHex, sleep } from "./dom.js";
import { formatByteSize } from "./format.js";
import { serviceSource } from "./service-source.js";
import { state, updateState } from "./state.js";

const RETRY_DELAY_MS = 2000;
const TAB_RESPONSE_TIMEOUT_MS = 200;
const PROXY_LIMIT_BYTES = 1e6; // The default `client_max_body_size` of nginx.
const TRANSIENT_ERROR_CODES = ["offline", "unavailable", "queue_full"];
const DIRECTORY_ERROR_MESSAGE = "This is a folder. Open it, and choose the files inside.";
const UNREADABLE_FILE_ERROR = {
  message: "This cannot be read. It is a folder, or has changed or moved since you chose it.",
};

export const filterUploadsByStatus = (...statuses) =>
  state.uploads.filter(({ status }) => statuses.includes(status));
const getUploadPath = ({ key }) => `v1/uploads/${key}`;
const isReadable = (file) =>
  file
    .slice(0, 1)
    .arrayBuffer()
    .then(
      () => true,
      () => false,
    );
const isServiceReachable = () =>
  sendRequest("GET", "healthz").then(
    () => true,
    () => false,
  );
let isSending = false;
let storagePrefix; // Scoped to the API key, so that one key's uploads are never listed for another.

/**
 * Merge `changes` into `upload`, and write it to `localStorage` if it has been queued and the storage prefix
 * is known. The `place` field is the sort key that restores the selection order.
 */
function persistUpload(upload, changes) {
  const { key, name, size, modified, caption, options, status, place, wasTried } = Object.assign(
    upload,
    changes,
  );
  if (!storagePrefix || !options || !state.uploads.includes(upload)) return;
  localStorage[storagePrefix + key] = JSON.stringify({
    key,
    name,
    size,
    modified,
    caption,
    options,
    status,
    place,
    wasTried,
  });
}

/** Merge `changes` into `upload`, persist it and re-render. */
export function updateUpload(upload, changes) {
  persistUpload(upload, changes);
  pruneCompletedUploads();
}

/**
 * Remove the "done" uploads if all the rest are "staged", and re-render. Until then they are retained, so
 * that reselecting all files creates no duplicates.
 */
function pruneCompletedUploads() {
  if (filterUploadsByStatus("staged", "done").length === state.uploads.length)
    filterUploadsByStatus("done").forEach(removeUpload);
  updateState();
}

/** Remove `upload` from `localStorage` and from `state.uploads`. */
function removeUpload(upload) {
  delete localStorage[storagePrefix + upload.key];
  state.uploads = state.uploads.filter((candidate) => candidate !== upload);
}

/**
 * Return the result of `operation`. Retry it on `TRANSIENT_ERROR_CODES` until `signal` aborts, and show each
 * such error on `upload`.
 */
async function retryOnTransientError(upload, operation, signal) {
  for (;;) {
    try {
      return await operation();
    } catch (error) {
      if (!TRANSIENT_ERROR_CODES.includes(error.code) || signal?.aborted) throw error;
      updateUpload(upload, {
        progress: 0,
        errorMessage: `${error.message} Keep this page open: it will carry on by itself.`,
      });
      await sleep(RETRY_DELAY_MS);
    }
  }
}

/**
 * POST the file of `upload` and return its job, or the job that an earlier attempt created. Throw if the file
 * is unreadable, or after two disconnects while the service is reachable.
 */
async function postUpload(upload) {
  const { file, key, options, abortController } = upload;
  const body = new FormData();
  for (const [name, value] of Object.entries({ ...options, file })) body.set(name, value);
  const headers = { "Idempotency-Key": key, Prefer: "handling=lenient" };
  const onUploadProgress = (progress) => {
    upload.progress = progress;
    updateState();
  };
  for (let disconnectCount = 0; ; disconnectCount++) {
    // An earlier attempt may have created the job even though its response was lost.
    const existingJob =
      upload.wasTried && (await sendRequest("GET", getUploadPath(upload)).catch(ignoreNotFound));
    if (existingJob) return existingJob;
    if (!(await isReadable(file))) throw UNREADABLE_FILE_ERROR;
    // A proxy that rejects a large file closes the connection before the browser reads the response.
    if (disconnectCount === 2) {
      throw {
        message: `The upload broke off twice, though the service answers. ${
          file.size > PROXY_LIMIT_BYTES
            ? `A proxy in front of the service may refuse a file of ${formatByteSize(file.size)}. Ask its operator.`
            : "Try again."
        }`,
      };
    }
    updateUpload(upload, { wasTried: true, errorMessage: null });
    try {
      return await sendRequest("POST", "v1/jobs", {
        body,
        headers,
        signal: abortController.signal,
        onUploadProgress,
      });
    } catch (error) {
      if (error.code !== "offline" || abortController.signal.aborted || !(await isServiceReachable()))
        throw error;
    }
  }
}

/**
 * Submit any caption edit made since `upload` started, and mark it "done". Do nothing unless its status is
 * "arrived" and its caption is not being edited.
 */
export async function finalizeUpload(upload) {
  if (upload.status !== "arrived" || upload.isTyping || upload.isFinalizing) return;
  upload.isFinalizing = true;
  try {
    while (upload.caption !== upload.savedCaption) {
      const [{ caption }, idempotencyKey] = [upload, generateRandomHex(16)];
      await retryOnTransientError(upload, () =>
        serviceSource.reviseJob(upload.jobId, { caption }, idempotencyKey),
      );
      upload.savedCaption = caption;
    }
    if (upload.status === "arrived" && !upload.isTyping) updateUpload(upload, { status: "done" });
  } catch ({ message }) {
    updateUpload(upload, { errorMessage: `The video has arrived, but its caption has not. ${message}` });
  }
  upload.isFinalizing = false;
}

/** Record that the service created `job` for `upload`, and finalize the upload. */
function markUploadArrived(upload, job) {
  updateUpload(upload, {
    status: "arrived",
    jobId: job.id,
    savedCaption: upload.options.caption,
    errorMessage: null,
  });
  return finalizeUpload(upload);
}

/**
 * Send the "waiting" uploads one at a time, calling `onArrived` after each success, and return those
 * attempted. Return an empty array if an earlier call is still running, because that call sends them.
 */
export async function sendWaitingUploads(onArrived) {
  if (isSending) return [];
  isSending = true;
  const processedUploads = [];
  for (let upload; ([upload] = filterUploadsByStatus("waiting")).length;) {
    processedUploads.push(upload);
    const options = upload.wasTried ? upload.options : { ...upload.options, caption: upload.caption };
    updateUpload(upload, {
      status: "sending",
      options,
      progress: 0,
      errorMessage: null,
      abortController: new AbortController(),
    });
    const job = await retryOnTransientError(
      upload,
      () => postUpload(upload),
      upload.abortController.signal,
    ).catch(({ message }) => {
      if (upload.status === "sending") updateUpload(upload, { status: "failed", errorMessage: message });
    });
    if (upload.status === "sending") await markUploadArrived(upload, job).then(onArrived);
  }
  isSending = false;
  return processedUploads;
}

/** Mark `uploads` as "waiting", and assign the job `options` to those that have none. */
export function enqueueUploads(uploads, options) {
  for (const upload of uploads)
    persistUpload(upload, { status: "waiting", options: upload.options ?? options, errorMessage: null });
  updateState();
}

/**
 * Abort `upload`, delete it from the service if it was attempted, and remove it from the list. Aborting is
 * not sufficient, because the service or a proxy may already have the whole file.
 */
export async function withdrawUpload(upload) {
  upload.abortController?.abort();
  updateUpload(upload, { status: "withdrawn" });
  if (upload.wasTried)
    await retryOnTransientError(upload, () => sendRequest("DELETE", getUploadPath(upload)));
  removeUpload(upload);
  pruneCompletedUploads();
}

/**
 * Add `files` to the upload list, marking those in the set `directories` as "failed". After a reload, a file
 * that matches a "missing" upload resumes with its position and caption, and one that matches a "done" upload
 * is skipped.
 */
export function stageFiles(files, directories = new Set()) {
  const previousUploads = new Set(
    filterUploadsByStatus("missing").length ? filterUploadsByStatus("missing", "done") : [],
  );
  state.skippedCount = 0;
  for (const file of files) {
    const candidates = [...previousUploads].filter(
      ({ name, size }) => name === file.name && size === file.size,
    );
    const matchingUpload = candidates.find(({ modified }) => modified === file.lastModified) ?? candidates[0];
    previousUploads.delete(matchingUpload);
    if (matchingUpload?.status === "done") state.skippedCount++;
    else if (matchingUpload) persistUpload(matchingUpload, { file, status: "waiting" });
    else {
      const upload = {
        key: generateRandomHex(16),
        name: file.name,
        size: file.size,
        modified: file.lastModified,
        caption: "",
        place: Date.now() + state.uploads.length,
      };
      state.uploads.push(
        directories.has(file)
          ? { ...upload, status: "failed", errorMessage: DIRECTORY_ERROR_MESSAGE }
          : { ...upload, file, status: "staged" },
      );
    }
  }
  updateState();
}

/**
 * Return the set of upload keys whose files other tabs still hold, which must not be reported as "missing".
 * Also respond to the same query from other tabs.
 */
async function getOtherTabUploadKeys() {
  const [channel, uploadKeys] = [new BroadcastChannel(storagePrefix), new Set()];
  channel.onmessage = ({ data }) =>
    data
      ? data.forEach((key) => uploadKeys.add(key))
      : channel.postMessage(state.uploads.filter(({ file }) => file).map(({ key }) => key));
  channel.postMessage(null);
  await sleep(TAB_RESPONSE_TIMEOUT_MS);
  return uploadKeys;
}

const listStorageKeys = () =>
  Object.keys(localStorage).filter((storageKey) => storageKey.startsWith(storagePrefix));

/** Clear all uploads and return true, or return false if some are unfinished and the user declines. */
export function confirmAndClearUploads() {
  const hasUnfinishedUploads =
    filterUploadsByStatus("staged", "waiting", "sending", "arrived", "missing").length > 0;
  if (hasUnfinishedUploads && !confirm("Sign out, and forget the uploads that are not finished?"))
    return false;
  state.uploads = [];
  listStorageKeys().forEach((storageKey) => delete localStorage[storageKey]);
  return true;
}

/**
 * Load the uploads persisted for the API key with `keyFingerprint`. Complete interrupted withdrawals, and
 * finalize the uploads that the service had already received.
 */
export async function restoreUploads(keyFingerprint) {
  storagePrefix = `${location.pathname} ${keyFingerprint} upload `;
  // Persist the uploads that were queued before the fingerprint was known.
  state.uploads.forEach((upload) => persistUpload(upload, {}));
  const otherTabUploadKeys = await getOtherTabUploadKeys();
  const storedUploads = listStorageKeys()
    .map((storageKey) => JSON.parse(localStorage[storageKey]))
    .filter(({ key }) => !otherTabUploadKeys.has(key) && !state.uploads.some((upload) => upload.key === key));
  const uploads = storedUploads
    .sort((a, b) => a.place - b.place)
    .map((upload) => ({
      ...upload,
      status: ["done", "withdrawn"].includes(upload.status) ? upload.status : "missing",
    }));
  state.uploads.push(...uploads);
  pruneCompletedUploads();
  await Promise.all(
    uploads.map(async (upload) => {
      if (upload.status === "withdrawn") return withdrawUpload(upload);
      const job =
        upload.status === "missing" &&
        upload.wasTried &&
        (await sendRequest("GET", getUploadPath(upload)).catch(() => null));
      return job && upload.status === "missing" && markUploadArrived(upload, job);
    }),
  );
}
