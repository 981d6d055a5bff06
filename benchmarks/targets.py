"""What each work must reach, as a ratio between contenders of the same round."""

from dataclasses import dataclass
from statistics import median

from benchmarks.measuring import Results


@dataclass(frozen=True)
class Target:
    """`top`'s figure, over `bottom`'s if there is one, lies from `least` to `most`."""

    work: str
    title: str
    figure: str
    top: str
    bottom: str | None = None
    least: float = 0
    most: float = float("inf")

    def values(self, results: Results) -> list[float]:
        def figures(name: str) -> list[float]:
            return [{**vars(one), **one.notes}[self.figure] for one in results[name]]

        if self.bottom is None:
            return figures(self.top)
        return [a / b for a, b in zip(figures(self.top), figures(self.bottom), strict=True)]

    def is_met(self, results: Results) -> bool:
        return self.least <= median(self.values(results)) <= self.most

    @property
    def bounds(self) -> str:
        if self.most == float("inf"):
            return f"at least {self.least:g}"
        return f"{self.least:g} to {self.most:g}" if self.least else f"at most {self.most:g}"


def _faster(work: str, title: str, peer: str, least: float, ours: str = "ours") -> list[Target]:
    return [
        Target(work, f"{title}, {kind}", "wall_ms", f"{peer}, {kind}", f"{ours}, {kind}", least)
        for kind in ("HTTP", "gRPC")
    ]


def _leaner(work: str, title: str, kind: str, most: float) -> Target:
    title = f"{title}: client CPU over tritonclient's, {kind}"
    return Target(work, title, "cpu_ms", f"ours, {kind}", f"tritonclient, {kind}", most=most)


_SIZES = "300,000 texts", "30,000 texts"
_SERVERS = {
    "free": "the free model",
    "sleeping": "the sleeping model",
    "distant": "the same, 20 ms away",
}
_TASKS = {
    "tagging": "Tagging",
    "embeddings": "Embeddings",
    "answers": "Question answering",
    "images": "Image classification",
}
TARGETS = [
    *_faster("small", "One small request: speed over tritonclient's", "tritonclient", 1),
    *_faster("large", "19 MB: speed over tritonclient's", "tritonclient", 1.6),
    _leaner("large", "19 MB", "HTTP", 0.25),
    *_faster(
        "large",
        "19 MB in shared memory: speed over tritonclient's socket",
        "tritonclient",
        8,
        ours="ours with shared memory",
    ),
    *_faster("in_flight", "map, 4 in flight: speed over a plain loop's", "a plain loop", 3.7),
    *(_leaner("strings", "4,096 strings", kind, 0.7) for kind in ("HTTP", "gRPC")),
    _leaner("stream", "3,000 chunks", "gRPC", 1),
    *(
        Target(
            f"texts_{server}_{kind.lower()}",
            f"predict, {where}, {kind}'s tokenizer: speed over {peer}",
            "wall_ms",
            peer,
            "ours",
            least,
        )
        for peer, least, kinds in (
            ("an expert's script", 1, ("BERT", "RoBERTa")),
            ("the best of a grid", 0.9, ("BERT",)),
        )
        for server, where in _SERVERS.items()
        for kind in kinds
    ),
    Target(
        "python_thread",
        "The Python threads' time for a text, over a bare call's",
        "thread us a text",
        "ours",
        "a bare call",
        most=2,
    ),
    Target(
        "workers",
        "Two workers over one, start-up aside",
        "ms after the first result",
        "one",
        "two workers",
        1.6,
    ),
    *(
        Target(
            f"one_text_{server}",
            f"{call} of one text, {where}: time over by hand",
            "wall_ms",
            call,
            hand,
            most=1.5,
        )
        for server, where in (("free", "the free model"), ("cpu", "DistilBERT on the CPU"))
        for call, hand in (("predict", "by hand"), ("apredict", "by hand, asyncio"))
    ),
    Target(
        "texts_cpu",
        "predict, DistilBERT on the CPU: speed over the best of a grid's",
        "wall_ms",
        "the best of a grid",
        "ours",
        0.9,
    ),
    Target(
        "tokenized",
        "evaluate, tokenized: speed over a DataLoader's",
        "wall_ms",
        "a DataLoader",
        "ours",
        1.5,
    ),
    *(
        Target(
            work,
            f"{title}: speed over an expert's script",
            "wall_ms",
            "an expert's script",
            "ours",
            1,
        )
        for work, title in _TASKS.items()
    ),
    Target(
        "csv",
        "fastnn eval on a CSV: speed over evaluate's in memory",
        "wall_ms",
        "in memory",
        "fastnn eval",
        0.7,
    ),
    Target(
        "questions",
        "XQuAD: speed over FastNN's recipe",
        "wall_ms",
        "FastNN's recipe",
        "ours, gRPC",
        least=3.3,
    ),
    Target("questions", "XQuAD: the server's busy share", "server busy", "ours, gRPC", least=0.95),
    Target("growth", "Ten times the data: time", "wall_ms", *_SIZES, least=9, most=11),
    Target("growth", "Ten times the data: peak memory", "peak_mb", *_SIZES, least=0.9, most=1.1),
    Target("startup", "Import after torch, ms", "wall_ms", "import, after torch", most=100),
    Target("startup", "fastnn --help, ms", "wall_ms", "fastnn --help", most=300),
]
