"""The ways in which checkpoints lay out the three matrices of a gated MLP."""

from partywall.engine.layers import Expert
from partywall.engine.parameters import Linear, Stored


def separate_expert(name: str, hidden: int, width: int, bias: bool = False) -> Expert:
    return Expert(
        gate_proj=Linear(f"{name}.gate_proj", hidden, width, bias),
        up_proj=Linear(f"{name}.up_proj", hidden, width, bias),
        down_proj=Linear(f"{name}.down_proj", width, hidden, bias),
    )


def fused_expert(name: str, gate_up: Stored, down: Stored) -> Expert:
    """In `gate_up`, the gate's rows are followed by the others."""
    hidden, width = down.shape[-2:]
    up = gate_up._replace(first_row=gate_up.first_row + width)
    return Expert(
        gate_proj=Linear(f"{name}.gate_proj", hidden, width, stored=gate_up),
        up_proj=Linear(f"{name}.up_proj", hidden, width, stored=up),
        down_proj=Linear(f"{name}.down_proj", width, hidden, stored=down),
    )


def stacked_experts(
    module: str,
    count: int,
    hidden: int,
    width: int,
    names: tuple[str, str] = ("gate_up_proj", "down_proj"),
) -> tuple[Expert, ...]:
    """All in two tensors. A checkpoint may instead have each by itself, as MODULE.0.gate_proj."""
    gate_up, down = (f"{module}.{name}" for name in names)
    return tuple(
        fused_expert(
            f"{module}.{index}",
            Stored(gate_up, (count, 2 * width, hidden), index * 2 * width),
            Stored(down, (count, hidden, width), index * hidden),
        )
        for index in range(count)
    )
