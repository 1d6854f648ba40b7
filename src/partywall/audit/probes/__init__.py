"""The probes, in the order in which they run."""

from partywall.audit.probes.crosstalk import Crosstalk
from partywall.audit.probes.errors import Errors
from partywall.audit.probes.influence import Influence
from partywall.audit.probes.length import Length
from partywall.audit.probes.own_server import DuplicateIds, Pressure, StatusRoutes
from partywall.audit.probes.probe import Probe
from partywall.audit.probes.residue import Residue
from partywall.audit.probes.response_cache import ResponseCache
from partywall.audit.probes.shared_cache import SharedCache
from partywall.audit.probes.stored import Stored

PROBES: dict[str, type[Probe]] = {
    probe.name: probe
    for probe in (
        SharedCache,
        Residue,
        Influence,
        Crosstalk,
        ResponseCache,
        Errors,
        Stored,
        # After the others that are on by default, since it may use up the budget.
        Length,
        StatusRoutes,
        DuplicateIds,
        Pressure,
    )
}
