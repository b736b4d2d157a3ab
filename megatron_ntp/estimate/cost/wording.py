"""A team's shape in a few words, for `check` and for the line that a job prints as it shrinks."""

from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.cost.teams import TeamCounts


def _describe(job: Job, team: TeamShape) -> str:
    own, gpus = job.run_by(team), job.gpus_of(team)
    is_ragged = team.ranks != team.degree * team.replicas * job.cp
    grid = [f"TP{team.degree}" + " and up" * is_ragged]
    grid += [f"CP{job.cp}"] * (job.cp > 1) + [f"PP{own.pp}"] * (max(job.pp, own.pp) > 1)
    grid += [f"EP{own.expert_share(team).ep}"] * bool(job.model.experts)
    notes = [" x ".join(grid) + f" on {gpus} GPU" + "s" * (gpus > 1)]
    if job.dispatcher == "flex":
        notes.append("with its dispatcher" if own.dispatcher == "flex" else "with all-to-all")
    return ", ".join(notes + ["recomputing"] * bool(team.build.recomputed))


def shapes_in(job: Job, layout: TeamCounts) -> str:
    """Of the teams that are not as launched."""
    changed = [(team, count) for team, count in layout if team != job.whole]
    listed = (f"{count} of " * (count > 1) + _describe(job, team) for team, count in changed)
    return "; ".join(listed) or "whole teams only"
