"""Plans made in the tests' own process, which saves a launch for each."""

import dataclasses
import json

from vramscope import _core
from vramscope._protocol.job import Job, Media
from vramscope._worker.source import Source
from vramscope._worker.transformer.model import build_on_meta
from vramscope._worker.transformer.plan import ModelPlan


def plan_for(model, home="/nowhere", **flags):
    """`model` is a source or a config. `flags` are the fields of a job, and of its media."""
    source = model if isinstance(model, Source) else Source("model", str(home), model)
    media = Media(**{field.name: flags.pop(field.name, None) for field in dataclasses.fields(Media)})
    no_flags = dict.fromkeys(field.name for field in dataclasses.fields(Job))
    return ModelPlan(source, Job(**no_flags | flags | {"media": media}))


def fed(model, size=1, length=None, **flags):
    """The plan, the feed, and the shape of each input."""
    plan = plan_for(model, **flags)
    feed = plan.family.feed(plan, build_on_meta(plan))
    inputs = feed.batch(size, length, "meta")
    return plan, feed, {name: tuple(value.shape) for name, value in inputs.items() if hasattr(value, "shape")}


def assumed(plan):
    return {each.name: each.value for each in plan.assumed}


def judged(facts):
    """The caveats that a report would have for these facts."""
    pairs = [(fact, None) for fact in facts]
    return json.loads(_core.judge("{}", json.dumps(pairs), False, False, False))["caveats"]


def worded(facts):
    return [caveat["message"] for caveat in judged(facts)]
