"""Pretrained weights from a local safetensors file or the Hugging Face hub. Nothing is unpickled."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lesionkit.errors import LesionkitError
from lesionkit.utils.files import expand_user
from lesionkit.utils.progress import logger

_HUB_FILE = "model.safetensors"
# Commit hashes of the built-in models' backbones, so that an update on the hub cannot change a training result.
PINNED_REVISIONS = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
    "timm/vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454",
}
_NO_PICKLE = "Pickled checkpoints are never opened."
_REMEDY = "Give a local safetensors file with --set weights=FILE, or use random weights with --set pretrained=false."


@dataclass(frozen=True)
class PretrainedConfig:
    pretrained: bool = True
    weights: str = ""  # a local safetensors file, which replaces the download

    @property
    def should_load_weights(self) -> bool:
        return self.pretrained or bool(self.weights)


def disable_pretrained_weights[Config](config: Config) -> Config:
    """Return a config for the same architecture that reads no weights, from the hub or from a file."""
    return replace(config, pretrained=False, weights="") if isinstance(config, PretrainedConfig) else config


def read_weights(config: PretrainedConfig, repository: str | None, revision: str | None = None) -> dict[str, Tensor]:
    """Return the state_dict in the file `config.weights`, or else that of `repository` on the hub."""
    path = expand_user(config.weights) if config.weights else _download_weights(repository, revision)
    if not path.is_file():
        raise LesionkitError(f"There is no file {path}. {_REMEDY}")
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise LesionkitError(f"Cannot read {path} as safetensors ({error}). {_NO_PICKLE} {_REMEDY}") from error


@contextmanager
def translate_load_errors(config: PretrainedConfig, network_name: str) -> Iterator[None]:
    """Convert the error from loading another architecture's weights to a `LesionkitError`."""
    try:
        yield
    except (RuntimeError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        source = f"in {config.weights}" if config.weights else "that were downloaded"
        raise LesionkitError(f"The weights {source} do not match {network_name} ({cause}...). {_REMEDY}") from error


def _download_weights(repository: str | None, revision: str | None) -> Path:
    import huggingface_hub as hub

    if not repository:
        raise LesionkitError(f"No pretrained weights are published for this model. {_REMEDY}")
    revision = revision or PINNED_REVISIONS.get(repository)
    if isinstance(cached_path := hub.try_to_load_from_cache(repository, _HUB_FILE, revision=revision), str):
        return Path(cached_path)
    logger.info(f"Downloading the pretrained weights {repository}")
    try:
        return Path(hub.hf_hub_download(repository, _HUB_FILE, revision=revision))  # retries transient failures
    except Exception as error:  # the hub's errors share no base class, and its HTTP library changes with its version
        url, cause = hub.hf_hub_url(repository, _HUB_FILE, revision=revision), _describe_download_error(error)
        raise LesionkitError(f"Could not download the pretrained weights {url}: {cause} {_REMEDY}") from error


def _describe_download_error(error: Exception) -> str:
    """Return the cause of an exception from `hf_hub_download`, with the remedy if there is a specific one."""
    from huggingface_hub import errors

    # After a failed metadata request, the hub raises a cache miss whose `__cause__` is the request's exception.
    is_cache_miss = isinstance(error, errors.LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_cache_miss else error
    detail = f"{type(cause).__name__}: {' '.join(str(cause).split())}"
    match cause:
        case errors.OfflineModeIsEnabled():
            return "the file is not cached, and offline mode is enabled. Unset HF_HUB_OFFLINE."
        case errors.GatedRepoError():
            return "the repository is gated. Request access on its hub page, then set HF_TOKEN or run `hf auth login`."
        case errors.RepositoryNotFoundError():
            return "the repository does not exist, or it is private and HF_TOKEN grants no access to it."
        case errors.RevisionNotFoundError():
            return "the repository has no such revision."
        case errors.RemoteEntryNotFoundError():
            return f"the repository has no {_HUB_FILE}. {_NO_PICKLE}"
        case errors.HfHubHTTPError() if cause.response.status_code == HTTPStatus.TOO_MANY_REQUESTS:
            return "the hub's rate limit was exceeded (HTTP 429). Try again later, or set HF_TOKEN for a higher limit."
        case errors.HfHubHTTPError():
            return f"the hub returned HTTP {cause.response.status_code} ({cause.server_message or detail})."
        case _ if is_cache_miss:
            return f"the hub is unreachable ({detail}). Check the network."
        case _:
            return f"the download failed ({detail})."
