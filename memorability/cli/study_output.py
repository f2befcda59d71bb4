"""Console output of a study's plan, progress and results."""

from collections import Counter
from urllib.parse import urlsplit

from memorability.cli.output import print_table
from memorability_core.progress_bar import replace_control_characters, stderr
from memorability_core.results import format_target
from memorability_core.settings import is_loopback
from memorability_study.analysis import Agreement, Verdict
from memorability_study.http_bodies import Report, StudyView
from memorability_study.labels import Labels, Measured
from memorability_study.reliability import MIN_VIDEO_COUNT, Reliability
from memorability_study.trials import DEFAULT_CHECKS, AttentionChecks


def print_plan(study: StudyView, participant_url: str) -> None:
    """Print the size and schedule of `study`, and the `participant_url` to distribute."""
    print(f"Study {study.id}")
    print(f"{study.targets} targets and {study.fillers} fillers, {study.clip_seconds:g} s each.")
    print(
        f"First session: {study.trials[0]} clips, about {study.minutes[0]} minutes. "
        f"Targets return after {study.lags[0]} to {study.lags[1]} clips."
    )
    if hours := study.second_session_hours:
        print(
            f"Second session, {hours[0]:g} to {hours[1]:g} hours later: "
            f"{study.trials[1]} clips, about {study.minutes[1]} minutes."
        )
    print(
        f"{study.participants_needed} participants who finish give each target about {study.viewers} viewers "
        f"for each score. Recruit more, as some leave or are dropped. "
        f"Up to {study.max_participants} may enrol."
    )
    for note in study.notes:
        stderr.print(replace_control_characters(note))
    if is_loopback(urlsplit(participant_url).hostname or ""):
        stderr.print("This link works on this machine only. To publish it, see docs/study.md.")
    print(f"Hand out this link:\n{participant_url}")


def _format_reliability(reliability: Reliability) -> str:
    summary = f"{reliability.videos} videos, {reliability.viewers:g} viewers each."
    if reliability.split_half is None:
        return f"{summary} Reliability needs {MIN_VIDEO_COUNT} videos that differ, and several viewers each."
    summary += f" Split-half reliability {reliability.split_half:.2f}, "
    summary += f"which is {reliability.whole:.2f} for all viewers."
    if reliability.more_viewers is None:
        return f"{summary} That is too low to say how many more would reach {reliability.wanted:g}."
    if not reliability.more_viewers:
        return f"{summary} That reaches {reliability.wanted:g}."
    return (
        f"{summary} To reach {reliability.wanted:g}, add about {reliability.more_viewers} more viewers "
        f"a video ({reliability.more_participants} participants)."
    )


def print_label_quality(labels: Labels, checks: AttentionChecks) -> None:
    """Print how many sessions failed `checks`, and the reliability of `labels` for each target."""
    print(
        f"Dropped {sum(labels.dropped.values())} of {labels.sessions} sessions: "
        f"{labels.dropped['vigilance']} caught under {checks.min_vigilance:.0%} of vigilance repeats, and "
        f"{labels.dropped['false_alarms']} had over {checks.max_false_alarms:.0%} false alarms."
    )
    for target, reliability in labels.reliability.items():
        print(f"{format_target(target).capitalize()}: {_format_reliability(reliability)}")


def _format_agreement(agreement: Agreement | None) -> str:
    if not agreement or agreement.spearman is None:
        return f"needs {MIN_VIDEO_COUNT} videos with differing scores"
    interval = (
        f" (95% interval {agreement.interval[0]:.2f} to {agreement.interval[1]:.2f})"
        if agreement.interval
        else ""
    )
    return f"ρ {agreement.spearman:.2f}{interval}, on {agreement.videos} videos"


def _format_measured_score(measured_score: Measured | None) -> str:
    if not measured_score:
        return "-"
    low, high = measured_score.interval
    return f"{measured_score.score:.2f} ({low:.2f}-{high:.2f}) of {measured_score.viewers}"


def _print_version_comparison(comparison: Verdict) -> None:
    conclusion = f"{comparison.winner} won" if comparison.winner else "too close to call"
    heading = f"\nGroup {comparison.group}, {format_target(comparison.target)}: {conclusion}."
    print(replace_control_characters(heading))
    rows = [
        [video, _format_measured_score(measured_score)]
        for video, measured_score in comparison.versions.items()
    ]
    print_table(["version", "score (95% interval) of viewers"], rows)


def print_report(report: Report, participant_url: str, owner_page_url: str) -> None:
    """Print the enrollment, label quality, model agreement and version comparisons in `report`."""
    study, stage_counts = report.study, Counter(participant.stage for participant in report.participants)
    print(replace_control_characters(f"{study.name}: {study.status}. {study.problem or ''}".strip()))
    if study.status == "preparing":
        print(f"{study.prepared} of {study.targets + study.fillers} clips are ready.")
    print(f"Link to hand out: {participant_url}\nYour page: {owner_page_url}\n")
    print(
        f"{len(report.participants)} enrolled, of at most {study.max_participants}: "
        f"{stage_counts['playing']} playing, {stage_counts['waiting']} due back, "
        f"{stage_counts['away']} away and {stage_counts['done']} done."
    )
    for session_number, (target, min_viewer_count) in enumerate(report.fewest_viewers.items(), 1):
        finished_count = sum(
            participant.sessions_finished >= session_number for participant in report.participants
        )
        print(
            f"Session {session_number}: {finished_count} finished, of {study.participants_needed} needed. "
            f"Every target has at least {min_viewer_count} {format_target(target)} viewers, "
            f"of {study.viewers} wanted."
        )
    print_label_quality(report.labels, DEFAULT_CHECKS)
    for target in report.labels.reliability:
        agreement_text = _format_agreement(report.agreement.get(target))
        line = f"Measured against {report.model}'s predictions, {format_target(target)}: {agreement_text}."
        print(replace_control_characters(line))
    for comparison in report.verdicts:
        _print_version_comparison(comparison)
