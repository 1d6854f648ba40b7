"""Every fault, by name. The first is the incident that Partywall was built after."""

from partywall.errors import SetupError
from partywall.lab import engine_faults, gateway_faults, layer_faults, runtime_faults
from partywall.lab.fault import Fault

FAULTS: dict[str, type[Fault]] = {
    fault.name: fault
    for fault in (
        engine_faults.ReadAfterRefusal,
        engine_faults.UnclearedBuffer,
        engine_faults.StalePage,
        engine_faults.UnresetState,
        engine_faults.LateCopy,
        engine_faults.StaleBlockTable,
        engine_faults.WrongRestore,
        layer_faults.StaleRecurrentState,
        layer_faults.MisroutedExperts,
        runtime_faults.SharedCache,
        runtime_faults.UncountedSharedCache,
        runtime_faults.SharedHotPrompts,
        runtime_faults.StickyBias,
        runtime_faults.MisroutedReply,
        runtime_faults.ResponseCache,
        runtime_faults.SimilarityCache,
        gateway_faults.EchoingError,
        gateway_faults.UnscopedStore,
        gateway_faults.OpenStatus,
        gateway_faults.RoutedByCallersId,
    )
}


def find_fault(name: str) -> type[Fault]:
    if name not in FAULTS:
        raise SetupError(f"there is no fault {name!r}; `partywall lab` lists them")
    return FAULTS[name]
