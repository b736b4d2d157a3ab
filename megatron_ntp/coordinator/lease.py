"""Whether a coordinator can be sure that the job has no other. It does no I/O of its own.

An agent that gets a `Pong` follows no other coordinator for the hang timeout, and its next `Ping`
says so. A coordinator may act while the voters who have promised that outnumber all other members.
A member that is known to be dead counts for neither side. The log directory breaks a tie.
"""

import copy
import math
from collections.abc import Iterable
from enum import Enum, auto

from megatron_ntp.protocol.messages import Member, Members, Ping, Seat, Term

_CLOCK_MARGIN = 0.95


class Prospect(Enum):
    """If all members that are still in were heard from."""

    MAJORITY = auto()
    TIE = auto()
    MINORITY = auto()


class Lease:
    def __init__(self, term: Term, timeout: float, missed_at: float = -math.inf) -> None:
        """Before `missed_at`, no other coordinator can have gone on without this one's agent."""
        self.term, self._timeout, self._missed_at = term, timeout, missed_at
        self.revision = 0
        self.members: dict[Seat, Member] = {}
        """In order of seniority."""
        self.own: Seat | None = None
        self._learnt = -1, -1
        self._promises: dict[Seat, float] = {}
        self._known: dict[Seat, int] = {}
        """The revision that each member has."""
        self._changed_in: dict[Seat, int] = {}
        self._out_since: dict[Seat, float] = {}
        self._never_voters: set[Seat] = set()
        """Admitted by this coordinator, so that no other can count on them."""
        self._outvoted: set[Seat] = set()
        self.sure_until = -math.inf
        """When the lease lapses, as last worked out."""

    def announcement(self) -> Members:
        return Members(self.term, self.revision, self.own, list(self.members.values()))

    def is_in(self, seat: Seat) -> bool:
        return seat in self.members and not self.members[seat].is_out

    def _revise(self, *seats: Seat) -> None:
        self.revision += 1
        self._changed_in |= dict.fromkeys(seats, self.revision)
        self.sure_until = -math.inf

    # Who the members are.

    def learn(self, known: Members, now: float) -> None:
        """For a successor, which goes by the newest list that any of its agents has."""
        if (version := (known.term.number, known.revision)) <= self._learnt:
            return
        self._learnt, self.revision = version, max(self.revision, known.revision)
        self.members = {each.seat: copy.copy(each) for each in known.members}
        self.term = self.term._replace(number=known.term.number + 1)
        self._revise(*self.members)
        self._out_since = {seat: now for seat in self.members if not self.is_in(seat)}
        if known.leader in self.members:
            self.give_up([known.leader], now)

    def admit(self, seat: Seat, is_own: bool) -> None:
        self.bury(seat)  # whoever had its port before
        self.members[seat] = Member(seat, is_voter=is_own)
        if is_own:
            self.own = seat
        else:
            self._never_voters.add(seat)
        self._revise(seat)

    def give_up(self, seats: Iterable[Seat], now: float) -> None:
        for seat in list(filter(self.is_in, seats)):
            self.members[seat].is_out, self._out_since[seat] = True, now
            self._revise(seat)

    def found_dead(self, seat: Seat, now: float) -> None:
        """Found late, it may have left because the job ended under another coordinator."""
        is_early = now < max(self._missed_at, self._promises.get(seat, -math.inf))
        if is_early or self.holds(now):
            self.bury(seat)

    def bury(self, seat: Seat) -> None:
        if self.members.pop(seat, None):
            self._revise()
        for table in (self._promises, self._known, self._changed_in, self._out_since):
            table.pop(seat, None)
        self._never_voters.discard(seat)

    def settle(self, now: float) -> None:
        """A member stops counting against, or starts to vote, once the others know of it."""
        known = {seat: self._known.get(seat, 0) for seat in self.members if seat != self.own}
        known_to_ours = min((n for seat, n in known.items() if self.is_in(seat)), default=math.inf)
        for seat, since in list(self._out_since.items()):
            if self._changed_in[seat] <= known_to_ours and now > since + 2 * self._timeout:
                self.bury(seat)
        known_to_all = min(known.values(), default=0)
        for seat, member in self.members.items():
            if not (member.is_voter or member.is_out) and self._changed_in[seat] <= known_to_all:
                member.is_voter = True
                self._never_voters.discard(seat)
                self._revise()

    # What they have promised.

    def hear(self, seat: Seat, ping: Ping) -> None:
        self._known[seat] = ping.revision
        if ping.stamp is not None:
            self._promises[seat] = ping.stamp + _CLOCK_MARGIN * self._timeout

    def _rivals(self) -> list[Seat]:
        """Who could follow another coordinator, the first that could first."""
        seats = self.members.keys() - self._never_voters - {self.own}
        return sorted(seats, key=lambda seat: self._promises.get(seat, -math.inf))

    def _first_too_many(self, leavers: list[Seat]) -> tuple[int, Prospect]:
        ours, has_casting_vote = sum(each.is_voter for each in self.members.values()), True
        for theirs, seat in enumerate(leavers, 1):
            ours -= self.members[seat].is_voter
            has_casting_vote &= seat in self._outvoted
            if ours < theirs:
                return theirs, Prospect.MINORITY
            if ours == theirs and not has_casting_vote:
                return theirs, Prospect.TIE if theirs == len(leavers) else Prospect.MINORITY
        return 0, Prospect.MAJORITY

    def recount(self) -> None:
        count, _ = self._first_too_many(rivals := self._rivals())
        self.sure_until = self._promises.get(rivals[count - 1], -math.inf) if count else math.inf

    def holds(self, now: float) -> bool:
        if now >= self.sure_until:
            self.recount()
        return now < self.sure_until

    def gone(self, now: float) -> list[Seat]:
        free = (seat for seat in self._rivals() if self._promises.get(seat, -math.inf) <= now)
        return [seat for seat in free if not self.is_in(seat)]

    def prospect(self, now: float) -> Prospect:
        return self._first_too_many(self.gone(now))[1]

    def win_tie(self, term: Term, against: Iterable[Seat]) -> None:
        self._outvoted = set(against)
        self.enter(term)

    def enter(self, term: Term) -> None:
        self.term = term
        self._revise()
