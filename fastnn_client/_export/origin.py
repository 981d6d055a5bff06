"""Where a checkpoint lies, what it is for and which state it is in. Loads no weights."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastnn_client._errors import InputError
from fastnn_client.processors._table import TASKS, processor_class
from fastnn_client.processors.checkpoints import (
    WITHOUT_WEIGHTS,
    fetch_without_weights,
    read_settings,
)

if TYPE_CHECKING:
    from fastnn_client.processors.heads import CheckpointFacts

ADAPTER_FILE = "adapter_config.json"
NEEDS_CODE = (
    "needs its own Python code to load. Read that code, and if you trust it, pass "
    "--trust-remote-code (trust_remote_code=True)"
)
IN_PYTHON = "Load it in Python with its own class, and give the model to export_model"
_WEIGHTS = ("*.safetensors", "*.bin", "*.py", "[0-9]*_*/*")


class UnknownCheckpoint(InputError):
    """A name is neither a folder nor a model on the Hub."""


@dataclass(frozen=True)
class Origin:
    checkpoint: str  # a Hub id or an absolute path
    revision: str  # changes whenever the model may have
    config: dict[str, Any]

    @property
    def model_name(self) -> str:
        return plain_name(Path(self.checkpoint).name)

    @property
    def commit(self) -> str | None:
        """The commit of a checkpoint on the Hub."""
        return None if Path(self.checkpoint).is_absolute() else self.revision

    @property
    def architecture(self) -> str:
        is_timm = "pretrained_cfg" in self.config
        unstated = "TimmWrapperForImageClassification" if is_timm else "model of no stated class"
        return str((self.config.get("architectures") or [unstated])[0])

    def tasks(self) -> list[str]:
        """The tasks that it suits, in the table's order. There is at least one."""
        if found := tasks_of(self.facts):
            return found
        if not self.config.get("architectures"):
            raise InputError(
                f"the config.json of {self.checkpoint} names no class of model: "
                f"give --task, one of {', '.join(TASKS)}"
            )
        raise self.without_task()

    def without_task(self) -> InputError:
        advice = "Load it in Python, and give the model to export_model"
        for task in TASKS:
            head = processor_class(task).head
            if head.name == task and self.architecture.endswith(head.unused_heads):
                advice = f"With --task {task} it is used without its head"
        return InputError(
            f"{self.checkpoint} is a {self.architecture}, which is not supported: no task is for "
            f"that class of model. {advice}"
        )

    def bundled_model(self, task: str) -> str | None:
        """The bundled Python model that serves it for a task, where that needs no export."""
        recipe = processor_class(task).head
        bundled = recipe.bundled_model(self.facts)
        if bundled and self.config.get("architectures") and not recipe.suits(self.facts):
            raise self._unsupported(task)
        return bundled

    def _unsupported(self, task: str) -> InputError:
        return InputError(
            f"{self.checkpoint} is a {self.architecture}, which is not supported for {task}"
        )

    def export_task(self, asked: str | None = None) -> str:
        """The task whose recipe exports it."""
        if asked in TASKS or (asked and processor_class(asked).head.auto_class):
            tasks = [asked]
        else:  # a user's processor with no recipe reads the checkpoint's usual export
            tasks = self.tasks()
        for task in tasks:
            if not (bundled := self.bundled_model(task)):
                if not processor_class(task).head.loader(self.facts)[0]:
                    raise self._unsupported(task)
                return task
        raise InputError(
            f"{self.checkpoint} has no export for {task}: the bundled Python model '{bundled}' "
            f"runs it as it is. Serve it with: fastnn serve --model {self.checkpoint}"
        )

    @property
    def facts(self) -> "CheckpointFacts":
        from fastnn_client.processors.heads import CheckpointFacts

        return CheckpointFacts(self.architecture, self.config, self.has_file)

    def files(self, trust_remote_code: bool) -> Path:
        """A folder with all but its main weights."""
        folder = fetch_without_weights(self.checkpoint, self.commit, trust_remote_code)
        for module in (self.commit and read_settings(folder, "modules.json")) or ():
            if module["type"].endswith(("Dense", "LayerNorm")):  # asking for a file fetches it
                names = ("model.safetensors", "pytorch_model.bin")
                any(self.has_file(f"{module['path']}/{name}") for name in names)
        return folder

    def has_file(self, name: str) -> bool:
        if not self.commit:
            return Path(self.checkpoint, name).is_file()
        try:
            return _hub_file(self.checkpoint, name, self.commit).is_file()
        except UnknownCheckpoint:
            return False


def tasks_of(facts: "CheckpointFacts") -> list[str]:
    """Of the tasks that share a head, only the first."""
    heads = {task: processor_class(task).head for task in TASKS}
    return [task for task, head in heads.items() if head.name == task and head.suits(facts)]


def require_known_class(origin: Origin, trust_remote_code: bool) -> None:
    """transformers would load a subclass's checkpoint as the stock class, without a word."""
    import transformers

    name, is_stated = origin.architecture, origin.config.get("architectures")
    if not is_stated or name.lower() in map(str.lower, vars(transformers)["__all__"]):
        return
    own_code = [str(path) for path in (origin.config.get("auto_map") or {}).values()]
    if own_code and not trust_remote_code:
        raise InputError(f"{origin.checkpoint} {NEEDS_CODE}")
    is_declared = any(path.endswith(f".{name}") for path in own_code)
    if not (is_declared or origin.has_file("modules.json")):
        raise InputError(
            f"{origin.checkpoint} is a {name}, which transformers {transformers.__version__} does "
            f'not have. {IN_PYTHON}. If it is a stock model, correct "architectures" in its '
            "config.json"
        )


def plain_name(name: str) -> str:
    """A name that Triton can give a model."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-._") or "model"


def find_origin(checkpoint: str | os.PathLike[str], commit: str | None = None) -> Origin:
    name, path = os.fspath(checkpoint), Path(checkpoint).expanduser()
    if path.is_dir():
        file = path / "config.json"
        if not file.is_file():
            raise InputError(
                f"{name} has no config.json, so it is not a transformers checkpoint{hint_in(path)}"
            )
        files = {one for pattern in (*_WEIGHTS, *WITHOUT_WEIGHTS) for one in path.glob(pattern)}
        name, revision = str(path.resolve()), fingerprint(files)
    elif path.exists():
        raise InputError(f"{name} is a file: give the folder that save_pretrained wrote")
    elif not isinstance(checkpoint, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise UnknownCheckpoint(f"there is no checkpoint folder {name}")
    else:
        file = _hub_file(name, "config.json", commit)
        revision = file.parent.name  # the cache names a snapshot's folder after its commit
    try:
        config = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"the config.json of {name} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"the config.json of {name} is not a JSON object")
    return Origin(name, revision, config)


def hint_in(folder: Path) -> str:
    """For the folder of a whole training run."""
    saves = sorted(folder.glob("checkpoint-*"), key=lambda save: (len(save.name), save.name))
    return f". Did you mean {saves[-1]}?" if saves else ""


def is_adapter(checkpoint: str | os.PathLike[str]) -> bool:
    return Path(checkpoint, ADAPTER_FILE).expanduser().is_file()


def _hub_file(repository: str, name: str, commit: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, revision=commit))
    except Exception as error:  # the Hub's client raises those of its HTTP library too
        reason = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise UnknownCheckpoint(
            f"'{repository}' is not a folder, and could not be fetched from the Hub ({reason})"
        ) from error


def fingerprint(files: Iterable[Path]) -> str:
    """Hashing gigabytes on every run would be slow, and any write changes a file's ctime."""
    stats = [(file.name, file.stat()) for file in sorted(files) if file.is_file()]
    state = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for name, s in stats]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:40]
