"""The config's schema and loading. Nothing here imports torch, so a mistake is reported at once."""

from megatron_easyppo.config.loading import dump_config, flatten, load_config
from megatron_easyppo.config.resolution import resolve
from megatron_easyppo.config.schema import Config

__all__ = ["Config", "dump_config", "flatten", "load_config", "resolve"]
