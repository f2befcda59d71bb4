/** @file Entry point of the library page, which polls the running service. */
import { sleep } from "./dom.js";
import { serviceSource } from "./service-source.js";
import { state } from "./state.js";
import { initializeUploadView } from "./upload-view.js";
import { startWorkspace } from "./workspace.js";

const POLL_INTERVAL_MS = 700;
const IDLE_TICKS_PER_REFRESH = 7;
const { refreshState, initialLoad } = startWorkspace(serviceSource, "Library");
initializeUploadView(refreshState);

initialLoad.then(async () => {
  for (let tickCount = 1; ; tickCount++) {
    await sleep(POLL_INTERVAL_MS);
    const isBusy = state.library?.open || state.refreshError;
    if (!document.hidden && (isBusy || tickCount % IDLE_TICKS_PER_REFRESH === 0)) await refreshState();
  }
});
document.addEventListener("visibilitychange", () => document.hidden || refreshState());
