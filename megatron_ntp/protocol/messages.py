"""Every message between a job's processes. The unions at the end say who may send which to whom.

Each receiver matches on its union and ends in `assert_never`, so mypy finds an unhandled message.
"""

import re
from typing import Literal, NamedTuple

from msgspec import Struct

from megatron_ntp.config import Drill
from megatron_ntp.layout.batch import TeamSamples
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.layout.mirror import Key, Mirror
from megatron_ntp.layout.placement import Topology

VERSION = 6
"""Raise it with any change to this file that another release could misread."""


def _tag(class_name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", class_name).lower()


class Message(Struct, tag=_tag): ...


# Parts of messages.


type Seat = tuple[str, int]
"""Where an agent listens, which also tells it from an earlier agent with its number."""


class Term(NamedTuple):
    """One coordinator's time in charge, and where it listens."""

    number: int
    address: str
    port: int
    launched: float = 0.0

    @property
    def seat(self) -> Seat:
        return self.address, self.port

    @property
    def next(self) -> "Term":
        return self._replace(number=self.number + 1)


class Member(Struct, array_like=True):
    seat: Seat
    is_voter: bool = False
    is_out: bool = False
    """It has been given up on, but may be alive and not know that."""


class AgentAddress(Struct, omit_defaults=True):
    host: str
    address: str
    mirror_port: int
    rack: str | None = None
    """As the user labelled it."""
    switch: str | None = None
    """The nearest in Slurm's topology."""
    fast_address: str | None = None
    """On a faster network than `address`, which the mirror tries first."""
    first_local_rank: int = 0
    allocation: str | None = None
    """The Slurm job in which it runs."""


class Trouble(Struct):
    """What NVML holds against a GPU."""

    cause: str
    needs_reboot: bool = False


class Outlier(Struct):
    """What some ranks computed in a step that does not count until it has been looked into."""

    iteration: int
    ranks: list[int]
    """The furthest out first."""
    cause: str
    team: set[int] = set()
    samples: TeamSamples | None = None
    """The team's. Without them the step is only run again, as no one team stood out."""
    stage: int | None = 0
    """None if whole teams were compared, as their layers are cut differently."""
    norm: float | None = None
    """None for a NaN."""
    usual_norm: float = 0.0
    loss: float | None = None
    """If Megatron found that spiky."""


class Replay(Struct):
    """Before this step, each team runs these samples for nothing. The witness reports on them."""

    iteration: int
    samples: TeamSamples
    witness: int
    """A team."""


class Divergence(Struct):
    """A step whose NaN is the job's own, and ends it."""

    iteration: int
    text: str
    details: str


type Rung = Literal["rebuild", "drop", "respawn", "checkpoint"]


class Ladder(Struct):
    """What is left to try against an error on healthy ranks that may be NTP's own."""

    step: int
    """The first that did not count. Once it does, the error is behind the job."""
    rungs: list[Rung]
    text: str
    details: str


class Marks(Struct):
    """What the coordinator has decided and nobody else could tell a successor. Agents keep it."""

    revision: int = 0
    lost_agents: set[int] = set()
    drained: set[int] = set()
    """Ranks that are to leave at a step boundary, or have left."""
    newcomers: set[int] = set()
    """Ranks that have returned, until a step counts that they took part in."""
    dropped: set[int] = set()
    """Ranks of degraded teams that have failed. They sit out until some rank returns."""
    ladder: Ladder | None = None
    description: str | None = None
    """From the first `Ready` that had one."""
    has_failed_shape: bool = False
    """Whether a team has raised an error in a shape of the planner's. The others avoid those."""
    has_masked_tokens: bool = False
    """Whether any rank has seen a microbatch in which some tokens count for nothing."""
    leaving: set[int] = set()
    """Agents that have had a signal, and go once the mirror needs them no more."""
    retries: dict[int, tuple[float | None, int]] = {}
    """For each rank that was slow or cut off: when to try it again, and how often it was out."""
    unlinked: set[int] = set()
    """Ranks of nodes that have failed a test of their links, until they pass one."""
    snapshot_interval: int = 1
    """Unless the user has given one."""
    absent: set[int] = set()
    """Ranks that were too busy warming up to answer a stop. They sit out until they do."""
    cold: set[int] = set()
    """Ranks whose process has computed nothing at the full TP degree."""
    warms_slowly: bool = False
    """Whether a warm-up has taken longer than `--ntp-warm-up-wait`."""
    has_trained: bool = False
    outlier: Outlier | None = None
    cleared: int = 0
    """The last step whose outlier was not a GPU's doing."""
    is_nan: bool = False
    """Whether the last step was not finite, in a job that trains on regardless."""
    divergence: Divergence | None = None
    innocent_ratio: tuple[float, float] = (0.0, 0.0)
    """The furthest that the data alone has lately taken a replica's gradients, and when."""
    strikes: dict[int, float] = {}
    """When each rank was last among those whose wrong result a replay did not have."""
    attempts: int = 0
    """Interruptions since the last committed step that a bug could have caused."""
    sick: set[int] = set()
    """Those of `drained` that no operator has asked for."""
    allocation: str | None = None
    """The Slurm job of the launch."""
    joined: set[int] = set()
    """Agents whose numbers have been given to a newcomer."""
    borrowed: set[int] = set()
    """Those of them that have come at a request."""
    released: set[int] = set()
    """Agents that have been given back, and are not missed."""
    machines: int = 0
    """As launched."""
    requests: list[int] = []
    """For nodes that have yet to come, the oldest first."""
    requests_made: int = 0


class Step(Struct):
    """The fields of the `step` event that a rank knows."""

    iteration: int
    loss: float | None
    grad_norm: float | None
    consumed_samples: int
    samples: int
    started: float
    seconds: float


class Restored(Struct):
    source: Literal["peers", "checkpoint"] | None
    bytes_moved: int
    phases: dict[str, float] = {}
    """Seconds, from the generation's beginning."""


type Rejection = Literal["loss", "gradients", "own NaN", "shared NaN"]
"""The first two are by Megatron's checks for spikes. A shared NaN is in the whole job's norm."""


class Reading(Struct, array_like=True):
    """Of one rank in one step."""

    rank: int
    norm: float | None
    """Of its own gradients, before they are mixed with other replicas'."""
    loss: float | None = None
    """Its largest, with `--check-for-spiky-loss`."""
    rejected: Rejection | None = None
    busy_seconds: float | None = None
    """In a timed step, for how long it did not wait for another rank or for data."""
    samples: TeamSamples | None = None
    """From a team's first rank."""


class GpuPower(Struct):
    """In watts, which are None for a GPU that could not be read."""

    rank: int
    cause: str | None
    """Why `ceiling`, the most that the GPU can use now, is not higher."""
    limit: float | None = None
    enforced: float | None = None
    normal: float | None = None
    ceiling: float | None = None


# From a rank to the coordinator, by way of its agent.


class Ready(Message):
    """The rank has left the last generation, and waits for this one to begin."""

    rank: int
    generation: int
    job: JobSpec
    collective_timeout: float
    gpu: str | None
    domain: str | None
    retained_from: int | None = None
    """The generation whose modules and team's groups it still has."""
    has_masked_tokens: bool = False
    saves_at_a_nan: bool = False
    description: str | None = None
    """Of the job and its GPUs, for the planner. Only until the rank has seen a `Begin`."""
    keeps_stages: bool = False
    trouble: Trouble | None = None


class Unwound(Message):
    """The rank is out of its step. If it hangs from here on, that is in an abort."""

    rank: int


class PairStore(Message):
    """Where `rank` meets its partner in a test of links. The coordinator fills the address in."""

    generation: int
    server: int
    rank: int
    port: int
    address: str = ""


class LinksTested(Message):
    rank: int
    generation: int
    reached: dict[int, bool]
    """By partner."""


class Awake(Message):
    """The rank has stood still. The coordinator passes this back if its generation still runs."""

    rank: int
    generation: int
    since: float


class MirrorLags(Message):
    interval: int
    """With which training would not wait for it."""


class Halting(Message):
    """The rank has heard of the stop for this generation, with so many safe points passed."""

    rank: int
    generation: int
    passed: int


class Warm(Message):
    """A degraded rank has rehearsed a step. The coordinator passes the last one's on to all."""

    rank: int
    generation: int


type ErrorKind = Literal[
    "user",
    "mirror",
    "memory",
    "device",
    "nan",
    "communication",
    "link",
    "repeat",
    "process",
    "error",
]
"""A "link" has failed inside the rank's own team, and "communication" elsewhere.

After "repeat" the step is simply run again. After "process" the rank needs a new process.
"""


class ErrorReport(Message):
    rank: int
    kind: ErrorKind
    text: str
    details: str = ""
    in_step: tuple[int, TeamSamples] | None = None
    """The one in which it came, with the team's samples."""
    trouble: Trouble | None = None
    """With a device error."""


class Sick(Message):
    rank: int
    cause: str
    is_slow: bool = False
    needs_reboot: bool = False


class AwaitsStorage(Message):
    """The rank has lately spent most of its time on reading data or on a save."""

    rank: int
    seconds: float
    """Of the wait that it is in now."""


class Replayed(Message):
    """What a witness has computed."""

    generation: int
    reading: Reading


class StoreOpened(Message):
    """The generation's `TCPStore`. The coordinator passes it on to every rank."""

    generation: int
    port: int


class StepStarted(Message):
    generation: int
    iteration: int
    restored: Restored | None = None
    """In a generation's first step."""
    without_degraded: bool = False
    """The layout's degraded teams have not joined yet."""
    joining_seconds: float = 0.0
    """How long this step waited for them, if it is the one in which they join late."""


class StepEnded(Message):
    generation: int
    step: Step


class Mirrored(Message):
    """The snapshots of an agent's `count` owners are whole. It forwards the last rank's."""

    generation: int
    iteration: int
    count: int


class Measured(Message):
    """An agent has `count` ranks in this role, and forwards all their readings as one."""

    generation: int
    iteration: int
    is_degraded: bool
    count: int
    readings: list[Reading]


class MayPublish(Message):
    """A checkpoint is whole. The coordinator passes this back to all if it is to count."""

    generation: int
    iteration: int
    number: int
    """Of the generation's saves."""


class Saved(Message):
    iteration: int
    seconds: float


class Evaluated(Message):
    iteration: int
    loss: float | None
    seconds: float


type Logger = Literal["wandb", "tensorboard"]


class Logged(Message):
    """A call of a logger, which counts once this iteration does."""

    generation: int
    iteration: int
    logger: Logger
    call: str


class Checked(Message):
    """A degraded team has agreed with a healthy one."""

    ranks: list[int]
    tolerance_used: float


class Finished(Message):
    rank: int
    generation: int
    iteration: int
    has_exited: bool = False
    """At an exit duration, interval or signal, so with steps left."""


# From a rank, or from its monitor, to the agent alone.


class Hello(Message):
    pid: int


class VisibleGpus(Message):
    uuids: list[str]


class ExitsOn(Message):
    """The signal on which the job saves and ends, where the command line does not say."""

    number: int


class DrillFired(Message):
    drill: Drill


class Silent(Message):
    rank: int
    pid: int
    seconds: float


# From an agent to the coordinator.


class Started(Message):
    rank: int
    pid: int


class Died(Message):
    rank: int
    cause: str
    began: float
    crashed: bool = False


class Orphaned(Message):
    """These ranks have died with their parent process, through no fault of their own."""

    ranks: list[int]


class Signalled(Message):
    agent: int
    number: int
    is_exit_signal: bool
    """The one on which Megatron saves and stops."""


class ExitSignal(Message):
    """The job as a whole has had Megatron's exit signal. Every rank is told."""


class Terminate(Message):
    cause: str
    code: int


class PowerReport(Message):
    gpus: list[GpuPower]


class Ping(Message):
    sent: float
    """By the agent's clock."""
    stamp: float | None
    """That of the last `Pong`."""
    revision: int
    """That of the last `Members`."""


# From the coordinator to agents, and on to their ranks.


class Stop(Message):
    """Leave the running generation, and get ready for this one."""

    generation: int
    may_halt: bool = False
    """Healthy teams may halt at a safe point. Otherwise every rank aborts at once."""


class HaltAt(Message):
    generation: int
    safe_points: dict[int, int | None]
    """For an agent's teams, how many safe points to pass. None has the team abort."""


class TestLinks(Message):
    """For an agent's ranks, while the job stands still."""

    generation: int
    address: str
    seconds: float
    """For each round."""
    pairs: dict[int, list[tuple[int, int] | None]]
    """For each rank, its pair in each round. The first of the two serves their store."""


class Begin(Message):
    generation: int
    topology: Topology
    agents: list[AgentAddress | None]
    mirror: Mirror
    resume: Mirror | None
    has_trained: bool
    keeping: list[int] = []
    """The teams that go on with their retained state."""
    warm_up_wait: float = 0.0
    """How long the healthy teams, once they are set up, wait for the degraded ones."""
    follows_another: bool = False
    has_masked_tokens: bool = False
    snapshot_interval: int = 1
    replay: Replay | None = None
    diverges_in: int | None = None
    """A step in which the job is to save what it had before, and end."""


class Commit(Message):
    """Every shard of the state after `iteration` is mirrored, so that step counts."""

    generation: int
    iteration: int
    slot: int
    pause_next: bool
    """Wait after the next snapshot, for a change of layout."""
    scalars: dict[str, float] = {}
    """Goodput, for TensorBoard and W&B."""
    admits: bool = False
    """The degraded teams are warm, and join at the first step that is not yet assigned."""
    timed: tuple[int, int] = (0, 0)
    """The range of steps in which ranks measure how long they wait for each other."""
    snapshot_interval: int = 1
    """From the next snapshot on."""


class Exit(Message):
    code: int
    cause: str = ""
    details: str = ""


# From the coordinator to an agent alone.


class Evict(Message):
    """End the rank's process; `--respawn-after` decides whether another follows."""

    rank: int


class Respawn(Message):
    rank: int


class Retire(Message):
    """End the rank's process, and start no other."""

    rank: int


class Leave(Message):
    """The job goes on without this agent, which has had a signal or is given back."""

    is_released: bool = False


class Limits(Message):
    """Power limits by rank. The others get their normal ones."""

    watts: dict[int, float]


class Remember(Message):
    marks: Marks


class Pong(Message):
    stamp: float
    """By the coordinator's clock."""
    answers: float | None = None
    """When the `Ping` was sent, if the coordinator has a lease."""
    is_urgent: bool = False


class Members(Message):
    term: Term
    revision: int
    leader: Seat | None
    members: list[Member]


class Dismissed(Message):
    """The job goes on without this agent, if at all."""

    cause: str


# Opening a connection to the coordinator.


class Memory(Struct):
    """All that a successor coordinator needs from an agent."""

    generation: int = 0
    joined_in: int | None = None
    """A generation. The agent holds no snapshot of an earlier one."""
    order: Begin | None = None
    committed: Mirror | None = None
    marks: Marks | None = None
    down: list[int] = []
    returning: list[int] = []


class Greeting(Struct):
    """What every release can read of a connection's first message."""

    version: int = 0


class Join(Message):
    version: int
    agent: int | None
    """None asks for any free number."""
    agents: int
    ranks_per_agent: int
    address: AgentAddress
    port: int
    members: Members | None = None
    memory: Memory | None = None
    """Both are from an agent that has lost its coordinator."""
    command: dict[str, str] = {}
    """Digests of the script, and of each training flag's values."""
    is_newcomer: bool = False
    request: int | None = None
    """The one that has brought it."""


class Welcome(Message):
    agent: int
    members: Members | None
    """None until a successor has a lease."""
    torch_store: tuple[str, int]
    launched: float
    first_local_rank: int = 0
    is_guest: bool = False
    """Whether it runs in another Slurm job than the launch."""


class Enquire(Message):
    """From a node that has nothing but the log directory."""

    version: int


class Command(Message):
    """What the job's nodes run. Names and arguments are bytes, as they need not be UTF-8."""

    nodes: int
    ranks_per_node: int
    master_address: str
    respawn_after: float | None
    replace_node: bytes
    imports_once: bool
    script: bytes
    is_module: bool
    arguments: list[bytes]
    directory: bytes
    environment: dict[str, bytes]


class Drain(Message):
    """Of these ranks, or of all of a host's."""

    version: int
    ranks: list[int]
    host: str | None = None


class Restore(Message):
    version: int
    ranks: list[int]
    host: str | None = None


class Answer(Message):
    refusal: str | None


# Between an agent and its helper processes.


class DumpStacks(Message):
    """The rank is about to be ended, and is to leave what it can for its post-mortem."""


class StartRank(Message):
    """Names and arguments are bytes, as they need not be UTF-8."""

    rank: int
    env: dict[str, str]
    gpus: list[str]
    script: bytes
    """Empty for the package's own."""
    is_module: bool
    arguments: list[bytes]
    drills: list[Drill]
    exit_signal: int | None
    agent_pid: int
    launched: float
    agent_socket: str
    monitor_socket: str
    token: str


class StartMonitor(Message):
    agent_socket: str
    monitor_sockets: dict[int, str]
    hang_timeout: float


class Forked(Message):
    rank: int | None
    """None for the monitor."""
    pid: int


class Reaped(Message):
    rank: int | None
    pid: int
    code: int


class GuardGpu(Message):
    rank: int
    gpu: str | None


# Between a rank and an agent's store of snapshots. The snapshot's bytes follow a `Granted`.


class Access(Message):
    operation: Literal["create", "write", "read"]
    key: Key
    size: int
    offset: int = 0
    """Where a read begins."""
    front: int = 0
    """So many of a write's first bytes come last, and the store blanks them until then."""


class Granted(Message):
    path: str


class Denied(Message):
    cause: str
    is_full: bool


# Who sends what.

type StepReport = StepStarted | StepEnded | Measured | Mirrored | Saved | Evaluated | Finished
type HealthReport = Checked | Replayed | ErrorReport | Sick | AwaitsStorage | MirrorLags
type StopReport = Awake | Halting | Unwound | Ready | PairStore | LinksTested
type RankReport = StopReport | Warm | StoreOpened | MayPublish | StepReport | HealthReport
type Report = RankReport | Started | Died | Orphaned | Signalled | ExitSignal | Terminate
type PassedOn = Awake | Warm | StoreOpened | PairStore | MayPublish | ExitSignal
type Announcement = Stop | HaltAt | TestLinks | Begin | Commit | Exit | PassedOn
type Order = Announcement | Evict | Respawn | Retire | Leave | Remember

type RankToAgent = RankReport | Logged | Hello | VisibleGpus | ExitsOn | DrillFired | Silent
type AgentToRank = Announcement | DumpStacks
type AgentToCoordinator = Report | PowerReport | Logged | Ping
type Instruction = Order | Limits
type CoordinatorToAgent = Instruction | Pong | Members | Dismissed
type Opening = Join | Enquire | Drain | Restore
type Reply = Welcome | Command | Answer
type AgentToZygote = StartRank | StartMonitor
type ZygoteToAgent = Forked | Reaped
type AgentToGuardian = GuardGpu | Limits
type GuardianToAgent = PowerReport | Terminate
type StoreToRank = Granted | Denied
