"""Settings, read once from arguments and the environment into a frozen `Config`."""

from rpcdist._base.config.addresses import Address, parse_address
from rpcdist._base.config.environment import VARIABLES
from rpcdist._base.config.load import load_config, load_daemon_config
from rpcdist._base.config.names import name_problem
from rpcdist._base.config.placement import MAX_WORLD_SIZE
from rpcdist._base.config.settings import Config, DaemonConfig

__all__ = [
    "MAX_WORLD_SIZE",
    "VARIABLES",
    "Address",
    "Config",
    "DaemonConfig",
    "load_config",
    "load_daemon_config",
    "name_problem",
    "parse_address",
]
