"""The patches that keep each experiment tracker in its own offline mode, whatever the program asks for.

vramscope has asked for that mode in the environment, but a program's own settings would win. The tracker
would then fail on the closed network, or wait for it. MLflow has no such mode, and so has an adapter.
"""

from __future__ import annotations

import os
from typing import Any, NoReturn

from .._protocol import facts, variables
from .hooks import SPEED, Call, Patch, Prepare, Replace

#: By the name of the package.
NAMES = {
    "aim": "Aim",
    "clearml": "ClearML",
    "comet_ml": "Comet",
    "mlflow": "MLflow",
    "neptune": "Neptune",
    "neptune_scale": "Neptune",
    "swanlab": "SwanLab",
    "trackio": "Trackio",
    "wandb": "Weights & Biases",
}
_TRACKIO_ADDRESSES = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


def note(package: str) -> None:
    from . import probe

    probe.report(facts.kept_offline(tracker=NAMES[package]))


def _force(target: str, **arguments: Any) -> Patch:
    def hook(call: Call) -> Any:
        note(patch.library)
        return call(**arguments)

    patch = Patch(target, hook, SPEED)
    return patch


def _skip(target: str, result: Any = None) -> Patch:
    return Patch(target, lambda _: result, SPEED)


def _refuse(target: str) -> Patch:
    """For what cannot work without the server."""

    def hook(_: Call) -> NoReturn:
        raise RuntimeError(
            f"{patch.library}.{target.rpartition(':')[2].removesuffix('.__init__')} needs the server of "
            f"{NAMES[patch.library]}, which a dry run may not use. Leave that call out when the environment "
            f"has {variables.GPU}."
        )

    patch = Patch(target, hook, SPEED)
    return patch


def _open_aim_in_scratch(call: Call) -> Any:
    if not str(call["path"]).startswith(("aim://", "ssh://")):
        return call()
    note("aim")
    return call(path=os.path.join(os.environ[variables.SCRATCH], "aim"), init=True)


def _start_trackio_alone(call: Call) -> Any:
    for name in _TRACKIO_ADDRESSES:
        os.environ.pop(f"TRACKIO_{name.upper()}", None)
    note("trackio")
    return call(**dict.fromkeys(_TRACKIO_ADDRESSES))


PATCHES = [
    Patch("aim:Repo.__init__", _open_aim_in_scratch, SPEED, uses="path init"),
    Prepare("clearml:Task.set_offline", lambda set_offline: set_offline(True), SPEED),
    # Offline it would fork a reporter while its own thread starts git, and the two would deadlock.
    Replace("clearml:Task._report_subprocess_enabled", lambda _setting: False, SPEED),
    Patch("clearml:Task.set_offline", lambda _call: note("clearml"), SPEED),
    _force("comet_ml:Experiment.__init__", disabled=True),
    # Even offline, it would ask the cloud's metadata service about this machine.
    _force("comet_ml:OfflineExperiment.__init__", disabled=True, log_env_details=False),
    _force("comet_ml:start", online=False),
    _skip("comet_ml:login | comet_ml:init"),
    _refuse("comet_ml:API.__init__"),
    _refuse("comet_ml:Optimizer.__init__"),
    _force("neptune:Run.__init__", mode="debug", with_id=None),
    _force("neptune:Model.__init__ | neptune:ModelVersion.__init__", mode="debug", with_id=None),
    _force("neptune:Project.__init__", mode="debug"),
    _force("neptune_scale:Run.__init__", mode="disabled"),
    # Its callbacks send mail and chat messages.
    _force("swanlab:init", mode="disabled", callbacks=None),
    _skip("swanlab:merge_callbacks | swanlab:register_callbacks"),
    _skip("swanlab:login", True),
    _refuse("swanlab:Api.__init__"),
    Patch("trackio:init", _start_trackio_alone, SPEED),
    _force("trackio:Run.alert", webhook_url=None),
    _skip("trackio:sync | trackio:freeze"),
    _force("wandb:init", mode="disabled"),
    _skip("wandb:login", True),
    _skip("wandb:sweep", "dry-run"),
    _refuse("wandb:agent | wandb.wandb_agent:agent"),
    _refuse("wandb.apis.public:Api.__init__"),
]
