"""What the agent tells the virtual clock. `clock.rs` says what each mark means."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Begin:
    is_one_call: bool


@dataclass(frozen=True)
class Step:
    pass


@dataclass(frozen=True)
class Lap:
    pass


@dataclass(frozen=True)
class Repeat:
    times: float


@dataclass(frozen=True)
class FirstToken:
    pass


@dataclass(frozen=True)
class End:
    pass


Mark = Begin | Step | Lap | Repeat | FirstToken | End
