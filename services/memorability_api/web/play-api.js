/** @file Participant identity and HTTP requests. Every request is idempotent, so it is safe to retry. */
import { generateRandomHex, getElementById, sleep } from "./dom.js";

export const STUDY_ID = location.pathname.split("/").pop();
const ID_PARAMETERS = ["prolific_pid", "participant", "workerid"];
const REQUEST_TIMEOUT_MS = 30_000;

/** Return this study's random token `name` from `localStorage`, generating it on first use. */
const getOrCreateToken = (name) => (localStorage[`${STUDY_ID} ${name}`] ??= generateRandomHex(12));

/**
 * Return the participant id from the query string, or else a generated one. A generated id is not added to
 * the URL, because participants forward the link.
 */
export function getParticipantId() {
  const queryParameters = new Map(
    [...new URLSearchParams(location.search)].map(([name, id]) => [name.toLowerCase(), id.trim()]),
  );
  return (
    ID_PARAMETERS.map((name) => queryParameters.get(name)).find(Boolean) ?? getOrCreateToken("participant")
  );
}

/**
 * Send the JSON `body` to `path` under the study's URL, and return the response body as a Blob.
 * Retry with exponential backoff on network errors, timeouts, 429 and 5xx, to outlast a service restart.
 * Throw the service's error for any other failure status.
 */
export async function sendParticipantRequest(method, path, body) {
  const headers = {
    "X-Participant": getParticipantId(),
    "X-Secret": getOrCreateToken("secret"),
    "Content-Type": "application/json",
  };
  for (let failureCount = 0; ; failureCount++) {
    const abortController = new AbortController();
    setTimeout(() => abortController.abort(), REQUEST_TIMEOUT_MS * (1 + failureCount));
    const bufferedResponse = await fetch(`${STUDY_ID}/${path}`, {
      method,
      headers,
      body: JSON.stringify(body),
      signal: abortController.signal,
    })
      .then(async (response) => ({ status: response.status, blob: await response.blob() }))
      .catch(() => null);
    if (bufferedResponse && bufferedResponse.status < 500 && bufferedResponse.status !== 429) {
      getElementById("offline").hidden = true;
      if (bufferedResponse.status < 300) return bufferedResponse.blob;
      throw await bufferedResponse.blob
        .text()
        .then((text) => JSON.parse(text).error)
        .catch(() => new Error("The request was refused."));
    }
    getElementById("offline").hidden = !failureCount;
    await sleep(Math.min(4000, 250 * 2 ** failureCount));
  }
}

/** Return the participant's state as parsed JSON. `method` is "GET" to read it, or "PUT" to enroll first. */
export const fetchParticipantView = async (method) =>
  JSON.parse(await (await sendParticipantRequest(method, "participant")).text());
