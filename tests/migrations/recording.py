"""What the file of a format holds. The recorder writes it with a release, and the tests read it with today's code."""

import lzma
from pathlib import Path
from urllib.parse import quote

import msgspec

FOLDER = Path(__file__).parent / "formats"
ALL_STEPS = 100_000


class Chunk(msgspec.Struct):
    """Events for one stream or, without one, for those that their rows name."""

    stream: str | None
    columns: dict
    end_sequence: bool = False

    def observe(self, learner):
        learner.observe(self.stream, self.columns, end_sequence=self.end_sequence)


class Exchange(msgspec.Struct):
    """A POST, and its receipt if it has one."""

    path: str
    body: bytes
    headers: dict
    options: dict
    receipt: dict | None = None

    def send(self, http):
        response = http.post(self.path, content=self.body, headers=self.headers, params=self.options)
        assert response.is_success, response.text
        return response.json() if response.content else None


class Results(msgspec.Struct):
    """Each by stream."""

    scores: dict
    forecasts: dict


class ServedModel(msgspec.Struct):
    stored: dict = {}
    """By path, the answers that the stored data gave with no trainer running."""
    resends: list[Exchange] = []
    drained: Results | None = None
    """Once the queue was processed."""
    later_requests: list[Exchange] = []
    later: Results | None = None
    later_status: dict = {}
    truth: dict = {}
    """By stream, the columns that follow the later requests."""


class SavedModel(msgspec.Struct):
    """A file for `Learner.load`."""

    file: bytes
    spec: dict
    stored: Results
    later_chunks: list[Chunk]
    later: Results
    truth: dict


class Recording(msgspec.Struct):
    redis_commands: list[list]
    served: dict[str, ServedModel]
    saved: dict[str, SavedModel]
    snapshots: dict[str, SavedModel]
    expired_by: float
    """When the streams of the model `expired` were due, in seconds since 1970."""

    def write(self, version):
        (FOLDER / f"{version}.msgpack.xz").write_bytes(lzma.compress(msgspec.msgpack.encode(self)))

    @classmethod
    def read(cls, version):
        return msgspec.msgpack.decode(lzma.decompress((FOLDER / f"{version}.msgpack.xz").read_bytes()), type=cls)


def stream_path(model, stream):
    return f"/v1/models/{model}/streams/{quote(stream, safe='')}"


def served_results(http, model):
    streams = [
        stream["name"] for stream in http.get(f"/v1/models/{model}/streams").raise_for_status().json()["streams"]
    ]

    def read(part, **options):
        answers = {name: http.get(f"{stream_path(model, name)}/{part}", params=options) for name in streams}
        return {name: answer.raise_for_status().json() for name, answer in answers.items()}

    return Results(read("scores", limit=ALL_STEPS), read("forecast"))


def library_results(learner, streams):
    return Results(
        {name: learner.scores(name, limit=ALL_STEPS) for name in streams},
        {name: learner.forecast(name) for name in streams},
    )
