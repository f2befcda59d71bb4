/** @file Entry point of the participant page: consent, instructions, practice, trials and completion. */
import { createElement, getElementById, setChildren, sleep } from "./dom.js";
import { STUDY_ID, fetchParticipantView, getParticipantId, sendParticipantRequest } from "./play-api.js";
import {
  PRESS_INSTRUCTION,
  REMINDER_TEXT,
  hasLostFocus,
  runClipTrial,
  runShapeTrial,
  showStage,
} from "./play-stage.js";

// Practice uses shapes, so that it exposes the participant to none of the study's clips.
const PRACTICE_SEQUENCES = [
  ["circle", "triangle", "square", "circle", "diamond", "square"],
  ["cross", "hexagon", "arrow", "cross", "stripe", "hexagon"],
];
const PREFETCH_CLIP_COUNT = 3;
const PAUSE_MESSAGES = {
  away: "The game stopped because you left this window.",
  stall: "That clip did not play smoothly, so it will not count against you. Closing other tabs may help.",
};

const renderParagraph = (...children) => createElement("p", {}, children);
const formatLongDateTime = (timestamp) =>
  new Date(timestamp).toLocaleString("en", {
    weekday: "long",
    month: "long",
    day: "numeric",
    hour: "numeric",
    minute: "2-digit",
  });

/** Hide the stage, and show a screen with the heading `title` and `content`. */
function showScreen(title, ...content) {
  const heading = createElement("h1", { tabIndex: -1 }, title);
  getElementById("stage").hidden = true;
  setChildren(getElementById("view"), heading, content).hidden = false;
  heading.focus(); // Focus the heading, because a late space bar press would activate a focused button.
}

/** Show a screen with a `buttonLabel` button, and resolve to the result of `onClick` once it is clicked. */
function showScreenUntilClick(title, content, buttonLabel, onClick = showStage) {
  return new Promise((resolve) => {
    const button = createElement("button", { className: "primary" }, buttonLabel);
    button.onclick = () => {
      button.disabled = true;
      resolve(onClick());
    };
    showScreen(title, content, button);
  });
}

/** Show the consent text of `view`. Enroll the participant once they agree, and return their new state. */
function requestConsent(view) {
  const secondSessionHours = view.second_session_hours;
  return showScreenUntilClick(
    "Memory game",
    [
      createElement("p", { className: "consent" }, view.consent),
      createElement(
        "p",
        { className: "soft" },
        `It takes about ${view.minutes[0]} minutes.`,
        secondSessionHours &&
          ` You may be asked back for a second part of ${view.minutes[1]} minutes, ${secondSessionHours[0]} to ${secondSessionHours[1]} hours later.`,
        " If you do not agree, close this page.",
      ),
    ],
    "I agree",
    () => fetchParticipantView("PUT"),
  );
}

/** Show the instructions and run practice sequences until one has no mistakes or none remain. */
async function runPractice() {
  await showScreenUntilClick(
    "How to play",
    createElement(
      "ul",
      {},
      createElement("li", {}, "You will see silent clips, one after another."),
      createElement(
        "li",
        {},
        createElement("strong", {}, `${PRESS_INSTRUCTION} when a clip comes back.`),
        " Do nothing when it is new.",
      ),
      createElement(
        "li",
        {},
        "Some come back at once, and some much later. A blue frame shows that your press was noted.",
      ),
      createElement("li", {}, "Stay in this window. If you leave it, the game pauses."),
    ),
    "Try it with shapes",
  );
  // At most two attempts: vigilance trials detect participants who remain inattentive.
  for (const shapes of PRACTICE_SEQUENCES) {
    let mistakeCount = 0;
    for (const [index, shapeName] of shapes.entries()) {
      Object.assign(getElementById("progress"), { value: index, max: shapes.length });
      const isRepeat = shapes.indexOf(shapeName) < index;
      const isCorrect = ((await runShapeTrial(shapeName)) === "pressed") === isRepeat;
      mistakeCount += !isCorrect;
      if (isRepeat || !isCorrect) {
        getElementById("hint").textContent = isCorrect
          ? "Right: that one came back."
          : isRepeat
            ? `You had seen that one. ${PRESS_INSTRUCTION} when one comes back.`
            : "That one was new. Do nothing when one is new.";
        await sleep(isCorrect ? 600 : 1800);
      }
      getElementById("hint").textContent = REMINDER_TEXT;
    }
    if (!mistakeCount || shapes === PRACTICE_SEQUENCES.at(-1)) return;
    await showScreenUntilClick(
      "Once more",
      renderParagraph(`${PRESS_INSTRUCTION} only when a shape comes back. Here are some new ones.`),
      "Try again",
    );
  }
}

/** Show the introduction for the resumed, second or first session in `view`. The first includes practice. */
async function showIntroduction(view) {
  const remainingTimeText = `About ${Math.ceil(((view.end - view.next) * (view.clip_seconds + view.gap_seconds)) / 60)} min`;
  if (view.next > view.start || localStorage[getLastTrialStorageKey(view)] !== undefined) {
    return showScreenUntilClick(
      "Welcome back",
      renderParagraph(`${PRESS_INSTRUCTION} when a clip comes back. ${remainingTimeText} to go.`),
      "Continue",
    );
  }
  if (view.sessions_finished) {
    return showScreenUntilClick(
      "Second part",
      [
        renderParagraph(
          createElement("strong", {}, `${PRESS_INSTRUCTION} at each clip that you saw in the first part.`),
          " Do nothing at the others.",
        ),
        renderParagraph(`${remainingTimeText} in all.`),
      ],
      "Start",
    );
  }
  await runPractice();
  return showScreenUntilClick(
    "Ready",
    renderParagraph(
      `Now the clips. You will not be told whether you are right. ${remainingTimeText} in all.`,
    ),
    "Start",
  );
}

/** Return the `localStorage` key that holds the index of the last trial started in the session of `view`. */
const getLastTrialStorageKey = (view) => `${STUDY_ID} ${getParticipantId()} shown ${view.start}`;

/**
 * Run the trials from `view.next` up to `view.end` (exclusive), prefetching clips and submitting each answer.
 */
async function runSession(view) {
  const clipRequests = new Map();
  function loadClip(trialIndex) {
    if (!clipRequests.has(trialIndex))
      clipRequests.set(trialIndex, sendParticipantRequest("GET", `clips/${trialIndex}`));
    // The rejection is handled when the clip's trial awaits this promise.
    clipRequests.get(trialIndex).catch(() => {});
    return clipRequests.get(trialIndex);
  }
  const showPauseScreen = (reason) =>
    showScreenUntilClick("Paused", renderParagraph(PAUSE_MESSAGES[reason]), "Continue");

  loadClip(view.next);
  await showIntroduction(view);
  await sleep(800);
  for (let trialIndex = view.next; trialIndex < view.end; trialIndex++) {
    Object.assign(getElementById("progress"), { value: trialIndex - view.start, max: view.end - view.start });
    for (
      let prefetchIndex = trialIndex;
      prefetchIndex < Math.min(trialIndex + PREFETCH_CLIP_COUNT, view.end);
      prefetchIndex++
    )
      loadClip(prefetchIndex);
    const loadingHintTimer = setTimeout(() => (getElementById("hint").textContent = "Loading…"), 1000);
    const clip = await loadClip(trialIndex).finally(() => clearTimeout(loadingHintTimer));
    getElementById("hint").textContent = REMINDER_TEXT;
    clipRequests.delete(trialIndex);
    if (hasLostFocus || document.hidden) await showPauseScreen("away");
    // Void a trial that a reload interrupted, because replaying its clip would look like a repeat.
    const wasAlreadyStarted = localStorage[getLastTrialStorageKey(view)] === String(trialIndex);
    localStorage[getLastTrialStorageKey(view)] = trialIndex;
    const outcome = wasAlreadyStarted ? "void" : await runClipTrial(clip, view.gap_seconds);
    await sendParticipantRequest("PUT", `answers/${trialIndex}`, {
      answer: outcome in PAUSE_MESSAGES ? "void" : outcome,
    });
    if (outcome in PAUSE_MESSAGES && trialIndex + 1 < view.end) await showPauseScreen(outcome);
  }
}

/**
 * Render `codeOrUrl` as a link if it is an HTTP(S) URL, or else as a completion code. Return null if empty.
 */
function renderCompletion(codeOrUrl) {
  if (!codeOrUrl) return null;
  if (/^https?:\/\//i.test(codeOrUrl))
    return createElement(
      "a",
      { className: "primary", href: codeOrUrl, rel: "noreferrer" },
      "Record that you finished",
    );
  return [
    renderParagraph("Your completion code:"),
    createElement("code", { className: "copy code" }, codeOrUrl),
  ];
}

/** Render when and how to return for the second session, whose start and end times are `view.window`. */
function renderReturnInstructions(view) {
  const link = new URL(location.pathname, location.origin);
  link.searchParams.set("participant", getParticipantId());
  return [
    renderParagraph(
      "The second part opens on ",
      createElement("strong", {}, formatLongDateTime(view.window[0])),
      `, and closes on ${formatLongDateTime(view.window[1])}.`,
    ),
    renderParagraph(
      "Open the same link then, in this browser.",
      view.is_portable && " On another device, use this link, which is yours alone:",
    ),
    view.is_portable && createElement("code", { className: "copy" }, link.href),
  ];
}

/** Show the final screen for `view.stage`. */
function showEndScreen(view) {
  if (view.stage === "full")
    return showScreen(
      "This study is full",
      renderParagraph("It has all the participants that it needs. Thank you for coming."),
    );
  if (view.stage === "closed")
    return showScreen(
      "This study is not open",
      renderParagraph("It is not taking answers now. Thank you for coming."),
      renderCompletion(view.completion),
    );
  if (view.stage !== "done")
    return showScreen("First part done", renderReturnInstructions(view), renderCompletion(view.completion));
  return showScreen(
    "Thank you",
    renderParagraph(
      view.window ? "The time for the second part has passed." : "You have finished, and need not come back.",
    ),
    renderCompletion(view.completion),
  );
}

async function main() {
  if (!/^[A-Za-z0-9][\w-]{0,63}$/.test(getParticipantId())) {
    throw new Error(
      "The participant id in this link is not valid. It may have only letters, digits, - and _. Ask whoever sent it.",
    );
  }
  let view = await fetchParticipantView("GET");
  if (view.stage === "new") {
    if (!getElementById("clip").canPlayType('video/mp4; codecs="avc1.4d401e"'))
      throw new Error("This browser cannot play the clips. Try another.");
    view = await requestConsent(view);
    delete localStorage[getLastTrialStorageKey(view)];
  }
  if (view.stage === "playing") {
    await runSession(view);
    view = await fetchParticipantView("GET");
  }
  showEndScreen(view);
}

main().catch((error) => {
  if (error.code === "out_of_turn")
    return showScreenUntilClick(
      "The game has moved on",
      renderParagraph("It may be open in another tab."),
      "Continue here",
      () => location.reload(),
    );
  return showScreen(
    "The game cannot go on",
    renderParagraph(
      error.name === "SecurityError"
        ? "Allow this site to keep data, so that it can keep your place."
        : error.message,
    ),
  );
});
