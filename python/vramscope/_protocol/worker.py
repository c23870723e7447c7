"""The requests that a worker reads from standard input, and the replies that it writes."""

from dataclasses import dataclass
from typing import Literal

from .job import Job, Resolved
from .journal import FailedAllocation, Failure

Role = Literal["fit", "bench", "replay", "doctor", "card", "serve"]


@dataclass(frozen=True)
class Build:
    job: Job
    packages: list[str]


@dataclass(frozen=True)
class Cell:
    id: int
    job: Job
    packages: list[str]
    batch: int
    length: int | None
    mistakes: list[int]
    environment: dict[str, str]


@dataclass(frozen=True)
class RunCells:
    cells: list[Cell]


@dataclass(frozen=True)
class Method:
    device: str
    random_weights: bool
    text: str | None
    seed: int
    tf32: bool
    threads: int | None
    warmup: int | None
    iterations: int | None
    time_budget: float


@dataclass(frozen=True)
class Load:
    job: Job
    packages: list[str]
    method: Method


@dataclass(frozen=True)
class DescribeHardware:
    pass


@dataclass(frozen=True)
class Trial:
    batch: int
    length: int | None
    graph: bool


@dataclass(frozen=True)
class Time:
    calls: int


@dataclass(frozen=True)
class Replay:
    path: str


@dataclass(frozen=True)
class ReadCard:
    pass


@dataclass(frozen=True)
class ReadRates:
    pass


@dataclass(frozen=True)
class StartEngine:
    model: str
    flags: list[str]
    new_tokens: int | None


Request = (
    Build | RunCells | Load | DescribeHardware | Trial | Time | Replay | ReadCard | ReadRates | StartEngine
)


@dataclass(frozen=True)
class Ready:
    resolved: Resolved


@dataclass(frozen=True)
class Tokens:
    id: int
    done: int


@dataclass(frozen=True)
class Irregular:
    id: int
    token: int


@dataclass(frozen=True)
class Done:
    id: int
    exit_code: int


@dataclass(frozen=True)
class RealCard:
    index: int
    name: str
    uuid: str
    capability: tuple[int, int]
    capacity: int
    count: int


@dataclass(frozen=True)
class Hardware:
    card: RealCard | None
    threads: int
    versions: dict[str, str]
    allocator_settings: str | None


@dataclass(frozen=True)
class CardRates:
    float32_tflops: float
    half_tflops: float
    memory_gb_per_s: float
    host_gb_per_s: float


@dataclass(frozen=True)
class CardReading:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    capacity: int
    l2: int | None
    memory_clock_mhz: int | None
    memory_bus_bits: int | None
    is_integrated: bool
    used: int
    reserved: int
    torch: str


@dataclass(frozen=True)
class Settled:
    tokens: int | None
    loaded: int
    peak_allocated: int | None
    peak_reserved: int | None
    cache_freed: bool
    peak_resident: int
    other_attention: str | None = None


@dataclass(frozen=True)
class Sample:
    seconds: float
    first_token: float | None


@dataclass(frozen=True)
class Timed:
    samples: list[Sample]


@dataclass(frozen=True)
class TrialFailed:
    failure: Failure
    allocations: list[FailedAllocation]


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Estimate:
    seconds: float
    low: float
    high: float


@dataclass(frozen=True)
class Decoding:
    users: int
    step: Estimate


@dataclass(frozen=True)
class Served:
    requests: int
    prompt_tokens: int
    new_tokens: int
    prefill: Estimate
    decoding: list[Decoding]
    has_unpriced_layers: bool


@dataclass(frozen=True)
class Refused:
    message: str


@dataclass(frozen=True)
class Unusable:
    message: str


@dataclass(frozen=True)
class Crashed:
    message: str


Reply = (
    Ready
    | Tokens
    | Irregular
    | Done
    | Hardware
    | Settled
    | Timed
    | TrialFailed
    | Check
    | CardReading
    | CardRates
    | Served
    | Refused
    | Unusable
    | Crashed
)
