"""The probes. Each asks one question of an endpoint, and knows it only through a Session."""

from pkgutil import resolve_name

from partywall.audit.probes.probe import Probe
from partywall.registry import PROBES

PROBES_BY_NAME: dict[str, type[Probe]] = {probe.name: probe for probe in map(resolve_name, PROBES)}
