/** @file Renders the cards of a study report. */
import { createElement, getElementById } from "./dom.js";
import { TARGET_LABELS, formatPercent } from "./format.js";

const STAGE_LABELS = { playing: "Playing", waiting: "Due back", away: "Away", done: "Done" };
const EXCLUSION_REASON_LABELS = {
  vigilance: "missed vigilance clips",
  false_alarms: "too many false alarms",
};
const MAX_TABLE_ROWS = 500;

export const renderCard = (...content) => createElement("section", { className: "card" }, content);
export const renderNote = (...text) => createElement("p", { className: "soft" }, text);
const formatOptionalPercent = (fraction) => (fraction == null ? "–" : formatPercent(fraction));
const formatMeasurement = (measurement) =>
  measurement
    ? `${formatPercent(measurement.score)} (${formatPercent(measurement.interval[0])} to ${formatPercent(measurement.interval[1])}) of ${measurement.viewers}`
    : "–";

/** Render the first `MAX_TABLE_ROWS` of `rows` under `columnTitles`, with a note if any are omitted. */
export function renderTable(columnTitles, rows) {
  return createElement(
    "div",
    { className: "scrolls" },
    createElement(
      "table",
      {},
      createElement(
        "thead",
        {},
        createElement(
          "tr",
          {},
          columnTitles.map((title) => createElement("th", {}, title)),
        ),
      ),
      createElement(
        "tbody",
        {},
        rows.slice(0, MAX_TABLE_ROWS).map((cells) =>
          createElement(
            "tr",
            {},
            cells.map((cell) => createElement("td", {}, cell)),
          ),
        ),
      ),
    ),
    rows.length > MAX_TABLE_ROWS &&
      renderNote(`The first ${MAX_TABLE_ROWS} of ${rows.length}. The downloads have them all.`),
  );
}

/** Return a summary of the split-half `reliability`, and of the viewers needed to reach its target value. */
function describeReliability(reliability) {
  if (reliability?.split_half == null) return "Too few videos or viewers to say yet.";
  const metricsText = `${reliability.whole.toFixed(2)} with ${reliability.viewers} viewers a video; two halves of them agree at ${reliability.split_half.toFixed(2)}.`;
  if (reliability.more_viewers === null)
    return `${metricsText} That is too low to say how many more would reach ${reliability.wanted}.`;
  if (!reliability.more_viewers) return `${metricsText} That reaches ${reliability.wanted}.`;
  return `${metricsText} To reach ${reliability.wanted}, add about ${reliability.more_viewers} viewers a video (${reliability.more_participants} participants).`;
}

/** Return a summary of `agreement`, the Spearman correlation between predicted and measured scores. */
function describeAgreement(agreement) {
  if (agreement?.spearman == null) return "Too few videos to say yet.";
  const correlationText = `ρ = ${agreement.spearman.toFixed(2)} on ${agreement.videos} videos`;
  if (!agreement.interval) return `${correlationText}.`;
  const [low, high] = agreement.interval;
  const interpretation =
    low > 0
      ? "The model ranks them better than chance."
      : high < 0
        ? "The model ranks them worse than chance."
        : "That could be chance.";
  return `${correlationText} (95% interval ${low.toFixed(2)} to ${high.toFixed(2)}). ${interpretation}`;
}

/** Render the measured against the predicted scores in `report` for `target`, with one point per video. */
function renderScatterPlot(report, target) {
  const points = report.labels.videos
    .filter((label) => label.measured[target])
    .map(({ video, measured }) => ({ video, x: report.predicted[video][target], y: measured[target].score }));
  const xs = points.map((point) => point.x);
  const [minX, maxX] = [Math.floor(20 * Math.min(...xs)) / 20, Math.floor(20 * Math.max(...xs) + 1) / 20];
  const toCssPercent = (value) => `${100 * value}%`;
  return createElement(
    "div",
    {
      className: "plot",
      attrs: { role: "img", "aria-label": "Measured against predicted scores, a dot for each video" },
    },
    createElement("span", { className: "up title" }, "Measured"),
    createElement("span", { className: "across title" }, "Predicted"),
    [0, 0.5, 1].map((tick) => [
      createElement("span", { className: "up", style: { bottom: toCssPercent(tick) } }, formatPercent(tick)),
      createElement(
        "span",
        { className: "across", style: { left: toCssPercent(tick) } },
        formatPercent(minX + tick * (maxX - minX)),
      ),
    ]),
    points.map(({ video, x, y }) =>
      createElement("span", {
        className: "dot",
        title: video,
        style: { left: toCssPercent((x - minX) / (maxX - minX)), bottom: toCssPercent(y) },
      }),
    ),
  );
}

/**
 * Render the progress, reliability and model agreement for `target`, which session `sessionIndex` measures.
 */
export function renderSessionCard(report, target, sessionIndex) {
  const { study, participants } = report;
  const finishedCount = participants.filter(
    (participant) => participant.sessions_finished > sessionIndex,
  ).length;
  return renderCard(
    createElement("h2", {}, TARGET_LABELS[target]),
    createElement("progress", {
      value: report.fewest_viewers[target],
      max: study.viewers,
      attrs: { "aria-label": "Viewers" },
    }),
    createElement(
      "p",
      {},
      `Every target has at least ${report.fewest_viewers[target]} of the ${study.viewers} viewers wanted. `,
      `${finishedCount} finished this session, of ${study.participants_needed} needed.`,
    ),
    createElement("h3", {}, "Reliability"),
    createElement("p", {}, describeReliability(report.labels.reliability[target])),
    createElement("h3", {}, `Against the model “${report.model}”`),
    createElement("p", {}, describeAgreement(report.agreement[target])),
    report.agreement[target] && renderScatterPlot(report, target),
  );
}

/** Render the report's version comparisons, or return false if it has none. */
export function renderVersionsCard({ verdicts: comparisons }) {
  return (
    comparisons.length > 0 &&
    renderCard(
      createElement("h2", {}, "Versions"),
      createElement(
        "div",
        { className: "verdicts" },
        comparisons.map(({ group, target, versions, winner }) =>
          createElement(
            "div",
            {},
            createElement("h3", {}, `${group} · ${TARGET_LABELS[target]}`),
            createElement(
              "p",
              {},
              createElement("strong", {}, winner ? `${winner} won` : "Too close to call"),
            ),
            renderTable(
              ["Version", "Recognised (95% interval) of viewers"],
              Object.entries(versions).map(([video, measurement]) => [video, formatMeasurement(measurement)]),
            ),
          ),
        ),
      ),
    )
  );
}

/** Render a collapsible card that keeps the open state of the existing element `id`. */
function renderCollapsibleCard(id, title, ...content) {
  return createElement(
    "details",
    { id, className: "card", open: getElementById(id)?.open ?? false },
    createElement("summary", {}, createElement("h2", {}, title)),
    content,
  );
}

/** Render the videos in `report`, in descending order of their measured score for the first target. */
export function renderVideosCard(report) {
  const targets = Object.keys(report.fewest_viewers);
  const getFirstTargetScore = (label) => label.measured[targets[0]]?.score ?? -1;
  const labels = [...report.labels.videos].sort((a, b) => getFirstTargetScore(b) - getFirstTargetScore(a));
  return renderCollapsibleCard(
    "videos",
    `Videos (${labels.length})`,
    renderTable(
      ["Video", ...targets.flatMap((target) => [TARGET_LABELS[target], "Predicted"]), "False alarms"],
      labels.map(({ video, measured, false_alarm_rate: falseAlarmRate }) => [
        video,
        ...targets.flatMap((target) => [
          formatMeasurement(measured[target]),
          formatOptionalPercent(report.predicted[video][target]),
        ]),
        formatOptionalPercent(falseAlarmRate),
      ]),
    ),
  );
}

/** Render the report's participants. Each row's Delete button calls `onDelete` with the participant id. */
export function renderParticipantsCard({ participants }, onDelete) {
  const formatExclusions = (sessions) =>
    sessions
      .filter((session) => session.dropped_for)
      .map((session) => `Session ${session.session}: ${EXCLUSION_REASON_LABELS[session.dropped_for]}`)
      .join("; ");
  return renderCollapsibleCard(
    "participants",
    `Participants (${participants.length})`,
    renderTable(
      ["Id", "State", "Counted of answered", "Vigilance", "False alarms", "Dropped", ""],
      participants.map(({ id, stage, answered: answeredCount, sessions }) => [
        id,
        STAGE_LABELS[stage],
        `${sessions.reduce((sum, session) => sum + session.counted, 0)} of ${answeredCount}`,
        formatOptionalPercent(sessions[0]?.vigilance),
        sessions.map((session) => formatOptionalPercent(session.false_alarms)).join(", "),
        formatExclusions(sessions),
        createElement(
          "button",
          { onclick: () => onDelete(id), attrs: { "aria-label": `Delete ${id}` } },
          "Delete",
        ),
      ]),
    ),
  );
}

/** Render the study's status, participant link and enrollment counts, followed by `buttons`. */
export function renderSummaryCard({ study, participants, labels }, buttons) {
  const baseUrl = study.public_url?.replace(/\/*$/, "/") ?? location.href;
  const stageCounts = Object.entries(STAGE_LABELS).map(
    ([stage, stageLabel]) =>
      `${participants.filter((participant) => participant.stage === stage).length} ${stageLabel.toLowerCase()}`,
  );
  return renderCard(
    createElement("h2", {}, study.name, createElement("span", { className: "soft" }, ` · ${study.status}`)),
    study.problem && createElement("p", { className: "notice bad" }, study.problem),
    createElement(
      "p",
      {},
      "Link to hand out: ",
      createElement("code", { className: "link" }, new URL(`play/${study.id}`, baseUrl).href),
    ),
    createElement(
      "p",
      {},
      `${participants.length} enrolled, of at most ${study.max_participants}: ${stageCounts.join(", ")}. `,
      `Dropped as careless: ${labels.dropped.vigilance + labels.dropped.false_alarms} of ${labels.sessions} sessions.`,
    ),
    renderNote(
      `${study.targets} targets and ${study.fillers} fillers, ${study.clip_seconds} s each. Sessions take ${study.minutes.join(" and ")} minutes.`,
      study.status === "preparing" && ` ${study.prepared} clips are ready.`,
    ),
    study.notes.map((text) => renderNote(text)),
    createElement("div", { className: "buttons" }, buttons),
  );
}
