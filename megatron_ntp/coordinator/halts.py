"""After a stop, finds for each healthy team the safe point at which it halts."""

from collections.abc import Iterable

from megatron_ntp.layout.placement import Layout, world_of


class Halts:
    """Each method returns the teams for which it has news."""

    def __init__(self, layout: Layout) -> None:
        self.teams = [world_of(team) for team in layout.healthy_teams]
        self._team_of = {rank: team for team, ranks in enumerate(self.teams) for rank in ranks}
        self._counts: list[dict[int, int]] = [{} for _ in self.teams]
        self._safe_points: dict[int, int | None] = {}

    def hear(self, rank: int, passed: int) -> set[int]:
        if (team := self._team_of.get(rank)) is None or team in self._safe_points:
            return set()
        (counts := self._counts[team])[rank] = passed
        if len(counts) < len(self.teams[team]):
            return set()
        self._safe_points[team] = max(counts.values())
        return {team}

    def give_up(self, ranks: Iterable[int]) -> set[int]:
        """These ranks will reach no safe point, so their teams must abort."""
        teams = {self._team_of[rank] for rank in ranks if rank in self._team_of}
        news = {team for team in teams if self._safe_points.get(team, 0) is not None}
        self._safe_points.update(dict.fromkeys(news))
        return news

    def teammates(self, ranks: Iterable[int]) -> set[int]:
        teams = {self._team_of[rank] for rank in ranks if rank in self._team_of}
        return {rank for team in teams for rank in self.teams[team]}

    def safe_points_for(self, ranks: Iterable[int]) -> dict[int, int | None]:
        teams = {self._team_of.get(rank) for rank in ranks}
        return {team: self._safe_points[team] for team in teams if team in self._safe_points}
