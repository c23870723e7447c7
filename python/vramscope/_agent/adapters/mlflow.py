"""MLflow has no offline mode, so a store in scratch takes the place of any server or remote database."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from ..._protocol import variables
from ..._protocol.files import MLFLOW_FOLDER
from .. import trackers
from ..hooks import SPEED, Call, Patch

_FOLDER = Path(os.environ.get(variables.SCRATCH, os.sep), MLFLOW_FOLDER)
_STORE = _FOLDER.as_uri()


def _redirect_tracking(call: Call) -> Any:
    uri = call["resolved_store_uri"]
    if _is_local(uri) and uri not in (_STORE, str(_FOLDER)):
        return call()
    trackers.note("mlflow")
    return _tracking_store()


def _redirect_models(call: Call) -> Any:
    return call() if _is_local(call["resolved_store_uri"]) else call(resolved_store_uri=_STORE)


def _skip_uploads(call: Call) -> Any:
    """Skip the writes to a remote store of artifacts, such as S3, which even a local experiment may name."""
    repository, uri = call(), call["artifact_uri"]
    # These two lead to another repository, which comes by here too.
    if not _is_local(uri) and not uri.startswith(("runs:", "models:")):
        for method in ("log_artifact", "log_artifacts", "delete_artifacts"):
            setattr(repository, method, lambda *args, **kwargs: trackers.note("mlflow"))
    return repository


def _is_local(uri: str) -> bool:
    """Whether the store is made of files, which the file guard protects."""
    return urlparse(uri).scheme in ("", "file", "sqlite") and uri not in ("databricks", "databricks-uc", "uc")


@functools.cache
def _tracking_store() -> Any:
    from mlflow.store.tracking.file_store import FileStore

    class Store(FileStore):  # type: ignore[misc]
        """Makes up each experiment and run that the program expects the server to have."""

        def get_experiment_by_name(self, experiment_name: str) -> Any:
            known = super().get_experiment_by_name(experiment_name)
            return known or self.get_experiment(self.create_experiment(experiment_name))

        def _validate_experiment_does_not_exist(self, name: str) -> None:
            pass

        def get_experiment(self, experiment_id: str | None) -> Any:
            if experiment_id is not None and not self._has_experiment(str(experiment_id)):
                self._create_experiment_with_id(f"dry-run-{experiment_id}", str(experiment_id), None, None)
            return super().get_experiment(experiment_id and str(experiment_id))

        def _find_run_root(self, run_uuid: str, *args: Any, **kwargs: Any) -> Any:
            if super()._find_run_root(run_uuid, *args, **kwargs)[1] is None:
                made = self.create_run(None, "dry-run", 0, [], None).info.run_id
                folder = Path(super()._find_run_root(made)[1])
                description = folder / self.META_DATA_FILE_NAME
                description.write_text(description.read_text().replace(made, run_uuid))
                os.rename(folder, folder.with_name(run_uuid))
            return super()._find_run_root(run_uuid, *args, **kwargs)

    return Store(_STORE, _STORE)


_RUNS = "mlflow.tracking._tracking_service.registry:TrackingStoreRegistry"
_MODELS = "mlflow.tracking._model_registry.registry:ModelRegistryStoreRegistry"
_ARTIFACTS = "mlflow.store.artifact.artifact_repository_registry:ArtifactRepositoryRegistry"
PATCHES = [
    Patch(f"{_RUNS}._get_store_with_resolved_uri", _redirect_tracking, SPEED, uses="resolved_store_uri"),
    Patch(f"{_MODELS}._get_store_with_resolved_uri", _redirect_models, SPEED, uses="resolved_store_uri"),
    Patch(f"{_ARTIFACTS}.get_artifact_repository", _skip_uploads, SPEED, uses="artifact_uri"),
]
