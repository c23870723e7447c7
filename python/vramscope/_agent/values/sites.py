"""What the program's source says about each place that reads from the device. It is worked out once."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from types import CodeType, FrameType

from ..files import Owner, owner_of
from .loops import waits
from .loops.waits import Wait
from .tracing import bytecode, lines, source
from .tracing.flow import Flow, Kind, Use
from .tracing.source import Line


@dataclass(eq=False)
class Site:
    """One instruction that reads from the device, together with the calls that led to it."""

    #: A site is looked up by the ids of these. Holding them keeps the ids from being reused.
    codes: list[CodeType]
    #: The innermost line outside PyTorch.
    line: Line | None
    #: Whether a library is reading for a purpose that decides no size, such as to print a tensor.
    is_harmless: bool
    #: Whether the value went into code of the user's that has no source.
    is_untraceable: bool = False
    #: What the value decides, and where.
    uses: set[tuple[Use, Line]] = field(default_factory=set)
    #: The loops that wait for the value.
    waits: list[Wait] = field(default_factory=list)
    #: Whether there may be another: one that has no source, or that a debugger is tracing.
    is_in_untraceable_loop: bool = False
    #: How many placeholders it has given.
    reads: int = 0
    #: How many of those have differed from the one before, in a run in which floats fall or rise.
    improvements: int = 0

    @functools.cached_property
    def is_compared(self) -> bool:
        """Whether the user's code tests it as a float, as it would a loss or an accuracy, and that is all."""
        uses = {use for use, line in self.uses if owner_of(line.file) is Owner.USER}
        return Use.BRANCH in uses and uses.isdisjoint((Use.BOUND, Use.SIZE))


#: Other such functions, with the ends of the paths of their files.
_HARMLESS = {
    # These move weights to the host.
    "_apply": "/torch/nn/modules/module.py",
    "set_module_tensor_to_device": "/accelerate/utils/modeling.py",
    # It reads a box, to size a mask that lies within its image.
    "paste_mask_in_image": "/torchvision/models/detection/roi_heads.py",
    # These take a finished image's pixels, and decide whether to black it out.
    "pt_to_numpy": "/diffusers/image_processor.py",
    "forward": "/diffusers/pipelines/stable_diffusion/safety_checker.py",
}

_sites: dict[tuple[object, ...], Site] = {}
_flow = functools.cache(Flow)


def site_of(frames: list[FrameType], kind: Kind) -> Site:
    """`frames` is the stack at a read, innermost first."""
    key = (kind, *[(id(frame.f_code), frame.f_lasti) for frame in frames])
    if key not in _sites:
        _sites[key] = _analyse(frames, kind)
    return _sites[key]


def _analyse(frames: list[FrameType], kind: Kind) -> Site:
    site = Site(
        codes=[frame.f_code for frame in frames],
        line=lines.running(),
        is_harmless=any(_is_harmless(frame.f_code) for frame in frames),
    )
    if not site.is_harmless:
        _follow_outwards(site, frames, kind)
    return site


def _is_harmless(code: CodeType) -> bool:
    prints = code.co_name in ("__repr__", "__format__") and owner_of(code.co_filename) is Owner.TORCH
    return prints or code.co_filename.endswith(_HARMLESS.get(code.co_name, ()))


def _follow_outwards(site: Site, frames: list[FrameType], kind: Kind) -> None:
    """Follow the value through each frame, and on into its caller if it is returned."""
    flows: dict[int, Flow] = {}
    kinds = {kind}
    for depth, frame in enumerate(frames):
        code = frame.f_code
        owner = owner_of(code.co_filename)
        may_loop = waits.may_be_in_endless_loop(code, frame.f_lineno)
        # PyTorch's own functions are assumed to return the value, and to decide nothing by it.
        may_decide = bool(kinds) and owner is not Owner.TORCH
        if not (may_loop or may_decide):
            continue
        parsed = source.parse(code.co_filename)
        if parsed is None:
            site.is_untraceable = owner is Owner.USER
            site.is_in_untraceable_loop = bytecode.is_in_while(frame)
            return
        starts = bytecode.expressions_at(parsed, code, frame.f_lasti, frame.f_lineno)
        flow = flows[depth] = _flow(parsed, starts, frozenset(kinds))
        if may_decide:
            site.uses |= {(use, at) for use, at in flow.uses if at.number not in lines.checks(at.file)}
        # A comprehension's frame is not that of the loop around it.
        if (may_loop or owner is Owner.USER) and not code.co_name.endswith(("comp>", "<genexpr>")):
            site.waits += waits.find(flows, depth)
        kinds = flow.returned
