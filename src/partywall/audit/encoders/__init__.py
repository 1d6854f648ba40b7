"""Probes of a model that embeds or ranks. Each has the name of its counterpart for completions."""

from partywall.audit.encoders.encoder_gateway_probes import (
    EncoderErrorsProbe,
    EncoderIdsProbe,
    EncoderStatusProbe,
)
from partywall.audit.encoders.encoder_probes import (
    EncoderCacheProbe,
    EncoderCrosstalkProbe,
    EncoderInfluenceProbe,
    EncoderLengthProbe,
)
from partywall.audit.probes.probe import Probe

ENCODER_PROBES: dict[str, type[Probe]] = {
    probe.name: probe
    for probe in (
        EncoderCrosstalkProbe,
        EncoderInfluenceProbe,
        EncoderCacheProbe,
        EncoderLengthProbe,
        EncoderErrorsProbe,
        EncoderStatusProbe,
        EncoderIdsProbe,
    )
}
