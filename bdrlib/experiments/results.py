"""Results in memory and on disk.

Format 1 is JSON. A document holds ``format``, ``protocol`` (name, scale, revision, settings)
and a list of ``trials``. A trial holds its ``case`` and ``repeat``, its ``rows`` as one list per
column, and how it was made: ``data``, ``code``, ``hardware``, ``seconds`` and ``cpu_seconds``.
A results folder has ``protocol.json``, with no trials, and one document per trial in ``trials``.
A recorded file is one document, compressed with xz. A missing number is written ``NaN``.
"""

import json
import lzma
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
from filelock import FileLock

from bdrlib.experiments.protocol import Experiment, Json, case_key
from bdrlib.files import atomic_write

FORMAT = 1
RECORDED = Path(__file__).parent / "recorded"
PROVENANCE = ("seconds", "cpu_seconds", "hardware", "code", "data")


class ResultsError(RuntimeError):
    """Results are damaged, incomplete, in use, or cannot be pooled."""


def trial_key(case: Json, repeat: int) -> str:
    """The name of a trial's file and of its checkpoint folder."""
    return f"{case_key(case)}-{repeat:04d}"


class Ledger:
    """The finished trials of one protocol. It refuses any that would not be comparable."""

    def __init__(self, protocol: Json) -> None:
        self.protocol = protocol
        self.trials: dict[str, Json] = {}
        self.data_of_case: dict[str, str] = {}

    @property
    def recorded_file(self) -> Path:
        return RECORDED / f"{self.protocol['name']}.{self.protocol['scale']}.json.xz"

    def add(self, trial: Json) -> None:
        check_data(trial, self.data_of_case.setdefault(case_key(trial["case"]), trial["data"]))
        self.trials.setdefault(trial_key(trial["case"], trial["repeat"]), trial)

    def read(self, *paths: Path) -> None:
        for path in paths:
            document = read_document(path)
            theirs = document["protocol"]
            if theirs != self.protocol:
                changed = [key for key in self.protocol if theirs.get(key) != self.protocol[key]]
                raise ResultsError(
                    f"{path} holds a different protocol (it differs in {', '.join(changed)}). "
                    "Use another folder, or move those results away."
                )
            for trial in document["trials"]:
                self.add(trial)

    def read_folder(self, folder: Path) -> None:
        self.read(folder / "protocol.json", *sorted(folder.glob("trials/*.json")))

    def write(self, path: Path, trials: Iterable[Json]) -> None:
        document = {"format": FORMAT, "protocol": self.protocol, "trials": list(trials)}
        text = json.dumps(document, separators=(",", ":")).encode()
        with atomic_write(path) as file:
            file.write(lzma.compress(text) if path.suffix == ".xz" else text)


def check_data(trial: Json, expected: str) -> None:
    """Refuse a trial whose data is not that of the earlier trials of its case."""
    if trial["data"] != expected:
        raise ResultsError(
            f"Earlier trials of {trial['case']} used another copy of the data ({expected}, not "
            f"{trial['data']}). To start again on this copy, use --fresh and an empty folder."
        )


def read_document(path: Path) -> Json:
    """One file of results."""
    packed = path.read_bytes()
    try:
        document = json.loads(lzma.decompress(packed) if path.suffix == ".xz" else packed)
        version = document["format"]
    except (ValueError, KeyError, TypeError, lzma.LZMAError) as error:
        raise ResultsError(f"{path} is damaged. Delete it, and it will be made again.") from error
    if version != FORMAT:
        raise ResultsError(f"{path} has format {version}; upgrade bdrlib to read it.")
    return document


def record(folder: str | Path) -> Path:
    """Merge a results folder into the results that ship with bdrlib, and return that file.

    Trials that are already recorded stay as they are. The run may still be going on.
    """
    folder = Path(folder).expanduser()
    ledger = Ledger(read_document(folder / "protocol.json")["protocol"])
    target = ledger.recorded_file
    RECORDED.mkdir(exist_ok=True)
    with FileLock(RECORDED / ".lock"):
        if target.exists():
            ledger.read(target)
        ledger.read_folder(folder)
        ledger.write(target, (ledger.trials[key] for key in sorted(ledger.trials)))
    return target


@dataclass(frozen=True, repr=False)
class Results:
    """The finished trials of one scale of an experiment. ``len`` counts them."""

    experiment: Experiment
    scale: str
    finished: list[Json]

    def __len__(self) -> int:
        return len(self.finished)

    def __repr__(self) -> str:
        return f"<{self.experiment.name} ({self.scale}): {len(self)} of {self.planned} trials>"

    @property
    def settings(self) -> Json:
        """The settings that all its trials share."""
        return self.experiment.protocol(self.scale)["settings"]

    @property
    def planned(self) -> int:
        """The number of trials in the whole scale."""
        scale = self.experiment.scales[self.scale]
        return len(scale.cases) * scale.repeats

    @property
    def command(self) -> str:
        """The command that runs the missing trials."""
        return f"python -m bdrlib run {self.experiment.name} --scale {self.scale}"

    @cached_property
    def trials(self) -> pd.DataFrame:
        """A line for each trial, with its case, repeat, times, hardware and hashes."""
        cases = self.experiment.scales[self.scale].cases
        keys = dict.fromkeys(key for case in cases for key in case)
        lines = [trial | trial["case"] for trial in self.finished]
        return pd.DataFrame(lines, columns=[*keys, "repeat", *PROVENANCE])

    @cached_property
    def table(self) -> pd.DataFrame:
        """One line per row that a trial returned, after that trial's case and repeat."""
        columns = self.experiment.columns
        lengths = [len(trial["rows"][columns[0]]) for trial in self.finished]
        labels = self.trials.drop(columns=list(PROVENANCE))
        values = {
            name: [value for trial in self.finished for value in trial["rows"][name]]
            for name in columns
        }
        return labels.loc[labels.index.repeat(lengths)].reset_index(drop=True).assign(**values)
