"""The command line's options. Each is also an environment variable, ROLLOUT_ROUTER_<FLAG>."""

from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from sessions.session import ID_PREFIX, MAX_TEMPERATURE

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIONAL = "positional"
"""In a field's `Annotated`: it is given without a flag."""


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL such as http://host:port")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("must not hold a password, a query or a fragment")
    return url.rstrip("/")


def _database_url(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme not in ("postgresql", "postgres"):
        raise ValueError("must be a URL such as postgresql://user:password@host/name; for SQLite, give --data-dir")
    # The rest of such a password would be taken for the host, and shown in errors.
    if any(sign in rest.rpartition("@")[0] for sign in "@/"):
        raise ValueError("must have each @ and / of its user, password and parameters written as %40 and %2F")
    return url


def _listed(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _adapter(pair: str) -> str:
    if not all(pair.partition("=")):
        raise ValueError("must be NAME=DIR")
    return pair


Url = Annotated[str, AfterValidator(_http_url)]
Key = Annotated[str, Field(pattern=r"^[!-~]+$")]


class Options(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="ROLLOUT_ROUTER_",
        env_ignore_empty=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    log_format: Literal["text", "json"] = "text"
    """`text` (logfmt) or `json`."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """`debug`, `info`, `warning` or `error`."""


class RemoteOptions(Options):
    """Of a command that talks to a running router."""

    url: Url = "http://127.0.0.1:8000"
    """The router's URL."""
    admin_key: Key | None = Field(None, repr=False)
    """The router's admin key."""


class ModelOptions(Options):
    model: str = DEFAULT_MODEL
    """A model's name on Hugging Face, or its folder."""
    chat_template: Path | None = None
    """A Jinja file to use in place of the model's chat template."""
    reply_format: str | None = None
    """How to read tool calls and reasoning: a built-in format's name, or a JSON file. Chosen automatically."""


class ServeOptions(ModelOptions):
    engine: Annotated[list[Url], NoDecode, BeforeValidator(_listed)] = []
    """An SGLang server's URL; repeat it for several. With none, the embedded engine serves the model."""
    engine_key: Key | None = Field(None, repr=False)
    """The SGLang servers' API key."""
    engine_wait: float = Field(120, ge=0)
    """Seconds for which a turn waits while no engine is usable. A pause does not count."""
    health_interval: float = Field(2, gt=0)
    """Seconds between an engine's health checks."""
    temperature: float | None = Field(None, ge=0, le=MAX_TEMPERATURE)
    """The temperature of training sessions that give none."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs --admin-key."""
    port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 takes a free one."""
    public_url: Url | None = None
    """The origin of base_url, for agents on other hosts."""
    admin_key: Key | None = Field(None, repr=False)
    """The bearer key of every route but /health and a session's own."""
    data_dir: Path = Path("rollout-data")
    """The folder of the SQLite store. With --database, only the free space of its disk is used."""
    database: Annotated[str, AfterValidator(_database_url)] | None = Field(None, repr=False)
    """A PostgreSQL URL, for a store that replicas on several machines share."""
    workers: int = Field(1, ge=1, le=256)
    """How many processes serve the port. More than one needs --engine."""
    idle_timeout: float = Field(3600, gt=0)
    """Seconds after which a session with no call fails."""
    retry_grace: float = Field(5, ge=0)
    """Seconds for which a turn goes on after its client has left, so that a retry can join it."""
    drain_timeout: int = Field(60, ge=0)
    """Seconds for which turns in flight may go on once the router is told to stop."""
    heartbeat: float = Field(10, gt=0)
    """Seconds of silence after which a stream gets an empty event."""
    cache_mb: int = Field(1024, ge=0)
    """Memory for open sessions. The rest are read from the store when they are needed."""
    routed_experts: bool = False
    """Record each token's routed experts, for replaying a mixture of experts."""
    indexer_topk: bool = False
    """Record each token's indexer top-k, for replaying sparse attention."""
    device: str | None = None
    """The embedded engine's torch device. CUDA if there is one."""
    adapter: Annotated[list[Annotated[str, AfterValidator(_adapter)]], NoDecode, BeforeValidator(_listed)] = []
    """A LoRA adapter of the embedded engine, as NAME=DIR; repeat it for several."""

    @model_validator(mode="after")
    def _one_embedded_engine(self) -> Self:
        if self.workers > 1 and not self.engine:
            raise ValueError("--workers needs --engine, since each worker would load an embedded engine of its own")
        return self

    @model_validator(mode="after")
    def _guarded(self) -> Self:
        if self.admin_key is None:
            if not is_loopback(self.host):
                raise ValueError(f"--host {self.host} lets other machines in, so it needs --admin-key")
            if self.public_url and not is_loopback(urlsplit(self.public_url).hostname):
                raise ValueError("--public-url lets other machines in, so it needs --admin-key")
        elif self.admin_key.startswith(ID_PREFIX):
            raise ValueError(f"--admin-key must not begin with {ID_PREFIX}, as session IDs do")
        return self
