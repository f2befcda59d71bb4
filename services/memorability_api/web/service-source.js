/**
 * @file The workspace's data source for the running service. `report.js` defines a read-only source with only
 * the first five methods.
 */
import { ignoreNotFound, sendRequest } from "./api.js";
import { generateRandomHex, sleep } from "./dom.js";

const MAX_POST_ATTEMPTS = 3;
const getJobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;
const fetchBlob = (path) => sendRequest("GET", path, { type: "blob" });

/**
 * POST `json` to `path`, with up to `MAX_POST_ATTEMPTS` attempts on network errors. All attempts use one
 * `idempotencyKey`, so a lost response cannot create a duplicate job.
 */
async function postWithRetries(path, json, idempotencyKey = generateRandomHex(16)) {
  for (let attempt = 1; ; attempt++) {
    try {
      return await sendRequest("POST", path, { json, headers: { "Idempotency-Key": idempotencyKey } });
    } catch (error) {
      if (error.code !== "offline" || attempt === MAX_POST_ATTEMPTS) throw error;
      await sleep(300 * attempt);
    }
  }
}

/** Long-poll `job` until it finishes, and return its final state. Throw if it failed or was cancelled. */
async function waitForJob(job) {
  while (!job.finished_at)
    job = await sendRequest("GET", getJobPath(job.id), { headers: { Prefer: "wait=20" } });
  if (!job.result) throw job.error ?? { message: "It was cancelled." };
  return job;
}

export const serviceSource = {
  searchLibrary: (query) => sendRequest("GET", `v1/library?${new URLSearchParams(query)}`),
  /** Return the library entry `id`, or null if it does not exist. */
  getEntry: (id) => sendRequest("GET", `v1/library/${encodeURIComponent(id)}`).catch(ignoreNotFound),
  /** Return an entry's full result, including the timeline and heat map that the library omits. */
  getResult: async ({ job }) => (await sendRequest("GET", getJobPath(job.id))).result,
  compareEntries: (entries) =>
    postWithRetries("v1/compare", {
      jobs: entries.map(({ job }) => job.id),
      names: entries.map(({ name }) => name),
    }),
  getScoresCsv: ({ search, sort, order }) =>
    fetchBlob(`v1/library.csv?${new URLSearchParams({ search, sort, order })}`),

  getCapabilities: () => sendRequest("GET", "v1/capabilities"),
  getTimelineCsv: ({ job }) => fetchBlob(`${getJobPath(job.id)}/timeline.csv`),
  /** Request the first byte of `videoUrl`. A rejection indicates a download error, not a decoding error. */
  checkVideoUrl: ({ video_url: videoUrl }) =>
    sendRequest("GET", videoUrl, { type: "blob", headers: { Range: "bytes=0-0" } }),
  reviseJob: (jobId, changes, idempotencyKey) =>
    postWithRetries(`${getJobPath(jobId)}/revise`, changes, idempotencyKey),
  waitForJob,
  cancelJobs: ({ open_jobs: openJobIds }) =>
    Promise.all(openJobIds.map((id) => postWithRetries(`${getJobPath(id)}/cancel`))),
  deleteJob: ({ id }) => sendRequest("DELETE", getJobPath(id)).catch(ignoreNotFound),
  /** Run a heat map job for an entry's frame at `seconds`, and return the heat map. */
  async computeHeatmap({ job }, seconds) {
    return (
      await waitForJob(await postWithRetries(`${getJobPath(job.id)}/heatmap?seconds=${seconds.toFixed(3)}`))
    ).result.heatmap;
  },
  /** Run a highlight job with `options`, and return the highlight with its Blob as `file`. */
  async createHighlight({ job }, options) {
    const { id, result } = await waitForJob(
      await postWithRetries(`${getJobPath(job.id)}/highlight`, options),
    );
    const file = await fetchBlob(`${getJobPath(id)}/file`);
    serviceSource.deleteJob({ id }).catch(() => {}); // If this fails, the job is deleted with its video.
    return { file, ...result.highlight };
  },
};
