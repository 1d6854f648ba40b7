"""The names that `weights` can have, for the engine, the config and the command line alike."""

from typing import Literal

WeightsMode = Literal["bf16", "q8", "w8a8", "w8a8-reduced", "q4"]
