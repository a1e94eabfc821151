"""Server settings. Each is a `BPTT_*` variable, and the common ones are also flags."""

import ipaddress
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import ByteSize, Field, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from bptt_engine.spec import ModelSpec
from workers.container import memory_bytes

MIB = 2**20
PREFIX = "BPTT_"
SECRETS = ("api_token", "read_token", "redis_url")

Bytes = Annotated[ByteSize, Field(gt=0)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Settings(BaseSettings):
    """Sizes take units, as in `64MiB`. A secret can also be read from the file that `BPTT_<NAME>_FILE` names."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX,
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
    )

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65_535)
    root_path: str = ""
    """The sub-path at which a proxy offers the service, such as `/bptt`."""
    data_dir: Path | None = None
    """Where the embedded Redis keeps its files. Left out, in the user's data folder."""
    redis_url: str | None = Field(None, repr=False)
    """An outside Redis. Left out, `bptt serve` runs its own and fills this in for its parts."""
    accept_data_loss: bool = False
    """Use an outside Redis even if it could lose events that were acknowledged."""
    ray_address: str | None = None
    """An existing Ray cluster. Left out, a private one is started."""
    workers: int | None = Field(None, ge=1, le=1024)
    """Trainers in the pool. Left out, the number follows from the cores."""
    max_workers: int | None = Field(None, ge=1, le=1024)
    """What backlogs can make the pool grow to, on a cluster that someone else started."""
    worker_cpus: int | None = Field(None, ge=1, le=1024)
    """CPUs that each trainer asks of Ray, and so its threads."""
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")

    api_token: SecretStr | None = None
    read_token: SecretStr | None = None
    """Allows reading only, for dashboards and Prometheus."""
    allowed_hosts: Annotated[list[str], NoDecode] = []
    """Host names that clients may use, besides the loopback ones; separated by commas."""

    max_body_bytes: Bytes = ByteSize(64 * MIB)
    max_decoded_bytes: Bytes = ByteSize(256 * MIB)
    max_backlog_bytes: Bytes = ByteSize(256 * MIB)
    """Events of one model that are accepted and not yet processed."""
    max_streams: int = Field(100_000, ge=1)
    """Streams in each of a model's shards."""
    max_models: int = Field(10_000, ge=1)
    max_snapshots: int = Field(20, ge=1)
    """Snapshots that one model keeps."""
    max_idempotency_keys: int = Field(100_000, ge=1)
    """Keys that one model remembers; the oldest go first."""
    idempotency_seconds: float = Field(7 * 24 * 3600, ge=1)
    """How long a key is remembered."""
    redis_max_bytes: Bytes = Field(default_factory=lambda: ByteSize(memory_bytes() // 2))
    """The embedded Redis's `maxmemory`."""
    ingest_memory_share: float = Field(0.7, gt=0, le=1)
    """Events are refused once Redis uses this share of its `maxmemory`, so that it can always drain."""

    remote_write_max_models: int = Field(200, ge=0)
    """Metric names that Prometheus may feed."""
    remote_write_max_series: int = Field(10_000, ge=1)
    """Label sets of one metric."""
    remote_write_spec: str = "{}"
    """The spec, as JSON, of the models that remote write creates."""
    metrics_max_columns: int = Field(10_000, ge=1)
    """Columns of streams in one answer of `/metrics/streams`."""

    cache_bytes: Bytes = ByteSize(1024 * MIB)
    """What one trainer keeps in memory of its models' streams."""
    lease_seconds: float = Field(10.0, ge=1)
    """How long a silent trainer keeps its models."""
    stall_seconds: float = Field(600.0, ge=1)
    """How long a trainer may be stuck in one call before it is replaced."""

    @model_validator(mode="before")
    @classmethod
    def _secrets_from_files(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name in SECRETS:
            variable = f"{PREFIX}{name.upper()}_FILE"
            if name not in given and (path := os.environ.get(variable)):
                try:
                    given[name] = Path(path).read_text().strip()
                except OSError as error:
                    raise ValueError(f"{variable} names {path}, which cannot be read: {error.strerror}") from None
        return given

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split(cls, hosts: Any) -> Any:
        return hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts

    @field_validator("root_path")
    @classmethod
    def _is_a_sub_path(cls, path: str) -> str:
        path = f"/{path.strip('/')}".rstrip("/")
        if not re.fullmatch(r"(/[\w~-][\w.~-]*)*", path, re.ASCII):
            raise ValueError("give only the path, such as /bptt, in ASCII letters, digits and the signs / - _ . ~")
        return path

    @field_validator("remote_write_spec")
    @classmethod
    def _is_a_spec(cls, text: str) -> str:
        ModelSpec.parse(json.loads(text))
        return text

    @field_validator("api_token", "read_token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        if token is not None and not (len(token) and all("!" <= letter <= "~" for letter in token.get_secret_value())):
            raise ValueError("a token is one or more ASCII letters, digits or signs, with no spaces")
        return token

    @model_validator(mode="after")
    def _read_token_needs_api_token(self) -> Self:
        if self.read_token and not self.api_token:
            raise ValueError("BPTT_READ_TOKEN alone protects nothing: set BPTT_API_TOKEN too")
        return self
