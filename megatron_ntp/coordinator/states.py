"""The coordinator's states. Each holds what matters only while it lasts.

    Gathering --the last rank is ready--> Running --a fault, or a planned pause--> Gathering

Either leads to `Ended`, which is final.
"""

import math
from dataclasses import dataclass, field

from megatron_ntp.coordinator.blame import Incident
from megatron_ntp.coordinator.halts import Halts
from megatron_ntp.coordinator.inspection import Inspection
from megatron_ntp.coordinator.links import LinkTest


@dataclass
class Gathering:
    """Training has stopped, and each live rank is to say that it is ready for a new generation."""

    incident: Incident
    waiting: set[int]
    halts: Halts | None = None
    """While healthy teams may halt by themselves."""
    retained: dict[int, int | None] = field(default_factory=dict)
    """For each rank that is ready, the generation whose modules and groups it has retained."""
    patient_until: float = math.inf
    """Then the job goes on without the ranks that are still warming up, if it can."""
    culprit_known_at: float = math.inf
    stopped_at: float = math.inf
    stranded: set[int] = field(default_factory=set)
    """Ranks of degraded teams that were left in their dispatcher's kernels as the team aborted."""
    link_test: LinkTest | None = None
    """Once it has begun, `waiting` has the ranks that have yet to report on it."""
    has_majority: bool = False
    """At the launch, whether most ranks are ready."""


@dataclass
class Running:
    """One layout trains."""

    unfinished: set[int]
    inspection: Inspection
    is_recovering: bool = False
    """It follows another generation, and none of its steps has counted yet."""
    is_pausing: bool = False
    """The ranks have been told to wait after their next snapshot."""


@dataclass
class Ended:
    code: int


type State = Gathering | Running | Ended
