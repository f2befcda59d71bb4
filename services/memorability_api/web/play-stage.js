/** @file Presents one clip or practice shape per trial, and records whether the participant pressed. */
import { getElementById, sleep } from "./dom.js";

const STALL_TOLERANCE_MS = 500;
const PLAYBACK_START_TIMEOUT_MS = 10_000;
export const PRESS_INSTRUCTION = matchMedia("(pointer: coarse)").matches
  ? "Tap the screen"
  : "Press the space bar";
export const REMINDER_TEXT = `${PRESS_INSTRUCTION} if you have seen this one before.`;
let activeTrial = null;

/** Record the key or pointer `event` as a press in the active trial. Key auto-repeat is ignored. */
function handlePress(event) {
  if (getElementById("stage").hidden) return;
  event.preventDefault();
  if (!activeTrial?.hasStarted || event.repeat) return;
  activeTrial.wasPressed = true;
  getElementById("frame").classList.add("pressed");
}

addEventListener("keydown", (event) => (event.code === "Space" || event.key === " ") && handlePress(event));
getElementById("stage").addEventListener("pointerdown", handlePress);
getElementById("stage").addEventListener("contextmenu", (event) => event.preventDefault());

// Set on focus loss, because an unfocused page receives no key presses.
export let hasLostFocus = false;
function handleFocusLoss() {
  hasLostFocus = true;
  activeTrial?.interrupt("away");
}
addEventListener("blur", handleFocusLoss);
document.addEventListener("visibilitychange", () => document.hidden && handleFocusLoss());

/** Replace the instructions with the stage, and reset `hasLostFocus`. Call it from a user gesture. */
export function showStage() {
  getElementById("view").hidden = true;
  getElementById("stage").hidden = false;
  getElementById("hint").textContent = REMINDER_TEXT;
  hasLostFocus = false;
  // Loading during a user gesture lets a phone in low-power mode play all later clips.
  getElementById("clip").load();
}

/**
 * Call `presentStimulus` with a new trial, then wait `gapSeconds`. Return "pressed" or "passed", or the
 * reason that the trial is void: "away" or "stall".
 */
async function runTrial(presentStimulus, gapSeconds) {
  const trial = (activeTrial = { hasStarted: false, wasPressed: false, hasEnded: false });
  const interruption = new Promise((resolve) => (trial.interrupt = resolve));
  const completion = presentStimulus(trial)
    .then(() => sleep(1000 * gapSeconds))
    .then(
      () => (trial.wasPressed ? "pressed" : "passed"),
      () => "stall",
    );
  const outcome = await Promise.race([interruption, completion]);
  trial.hasEnded = true;
  activeTrial = null;
  getElementById("frame").classList.remove("pressed");
  getElementById("clip").classList.remove("on");
  getElementById("clip").pause();
  return outcome;
}

/** Play the video in `blob`, wait `gapSeconds`, and return the outcome as `runTrial` does. */
export async function runClipTrial(blob, gapSeconds) {
  const video = getElementById("clip");
  const url = URL.createObjectURL(blob);
  let stallTimer;
  const outcome = await runTrial(async (trial) => {
    const reportStall = () => trial.interrupt("stall");
    stallTimer = setTimeout(reportStall, PLAYBACK_START_TIMEOUT_MS);
    video.onerror = reportStall;
    video.src = url;
    await video.play();
    if (trial.hasEnded) return;
    trial.hasStarted = true;
    video.classList.add("on");
    // Any playback stall delays the end of the clip, so one deadline detects them all.
    clearTimeout(stallTimer);
    stallTimer = setTimeout(reportStall, 1000 * (video.duration - video.currentTime) + STALL_TOLERANCE_MS);
    if (!video.ended) await new Promise((resolve) => (video.onended = resolve));
    clearTimeout(stallTimer);
    video.classList.remove("on");
  }, gapSeconds);
  clearTimeout(stallTimer);
  video.onerror = video.onended = null;
  URL.revokeObjectURL(url);
  return outcome;
}

/** Show the practice shape `shapeName` for one second, and return the outcome as `runTrial` does. */
export async function runShapeTrial(shapeName) {
  const shape = getElementById("shape");
  const outcome = await runTrial(async (trial) => {
    trial.hasStarted = true;
    Object.assign(shape, { className: shapeName, hidden: false });
    await sleep(1000);
    if (!trial.hasEnded) shape.hidden = true;
  }, 0.6);
  shape.hidden = true;
  return outcome;
}
