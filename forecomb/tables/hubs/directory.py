"""The layout of a hub's directory, its `admin.json` and the metadata of its models."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forecomb.errors import InputError
from forecomb.tables.hubs.files import name_file_in_errors

_METADATA_SUFFIXES = (".yml", ".yaml")


@dataclass(frozen=True)
class HubDirectory:
    root: Path
    model_output: Path
    file_formats: tuple[str, ...]
    """The accepted formats of a submission, or none if `admin.json` does not list them."""

    @property
    def target_data(self) -> Path:
        return self.root / "target-data"

    @property
    def tasks_path(self) -> Path:
        return self.root / "hub-config" / "tasks.json"

    def list_metadata_files(self) -> dict[str, Path]:
        """Return the metadata file of each model id."""
        paths = sorted((self.root / "model-metadata").glob("*"))
        return {path.stem: path for path in paths if path.suffix.lower() in _METADATA_SUFFIXES}

    def read_designated_models(self) -> set[str] | None:
        """Return the models with `designated_model: true`, or None if no model's metadata has that field."""
        flags = {model: _read_designation(path) for model, path in self.list_metadata_files().items()}
        if all(flag is None for flag in flags.values()):
            return None
        return {model for model, flag in flags.items() if flag}


def find_hub(source: Any) -> HubDirectory | None:
    """Return the hub at `source`, or None if it is not the path of a directory with model output."""
    if not isinstance(source, str | os.PathLike):
        return None
    root = Path(source).expanduser()
    admin_path, admin = root / "hub-config" / "admin.json", {}
    # Unlike `Path.is_file`, these functions accept a string that is not a valid path.
    if os.path.isfile(admin_path):  # noqa: PTH113
        admin = read_json_object(admin_path)
    model_output = root / str(admin.get("model_output_dir") or "model-output")
    if not os.path.isdir(model_output):  # noqa: PTH112
        return None
    file_formats = admin.get("file_format") or []
    return HubDirectory(
        root,
        model_output,
        tuple(map(str, file_formats if isinstance(file_formats, list) else [file_formats])),
    )


def read_json_object(path: Path) -> dict[str, Any]:
    with name_file_in_errors(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise InputError(f"expected a JSON object, not {type(content).__name__}")
    return content


def _read_designation(path: Path) -> bool | None:
    import yaml

    with name_file_in_errors(path):
        try:
            metadata = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.YAMLError as error:
            raise InputError(f"invalid YAML: {' '.join(str(error).split())}") from error
        flag = metadata.get("designated_model") if isinstance(metadata, dict) else None
        if not isinstance(flag, bool | None):
            raise InputError(f"designated_model must be true or false, not {flag!r:.40}")
    return flag
