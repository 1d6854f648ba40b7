"""Every way in which a deployment enters or leaves quarantine, as one table. It does no I/O.

Two things put a deployment in: a finding on this gateway, or the store, where an operator or
another gateway has recorded a quarantine. Only the store lets it out, and
`AdminService.restore_model` changes the store only after every gateway's retest has passed.

Whether a runtime is *able* to serve is its health, which is not in this table. A deployment serves
when it is both healthy and ACTIVE.
"""

from enum import Enum, auto


class State(Enum):
    ACTIVE = auto()
    TRIPPED = auto()  # quarantined on this gateway, and not yet seen to be so in the store
    QUARANTINED = auto()
    ON_TRIAL = auto()  # quarantined; a retest has been asked for, and nothing found since
    RELAPSED = auto()  # quarantined; there has been a finding since the retest was asked for


class Trigger(Enum):
    FINDING = auto()  # from a runtime's own checks, a verifier or the sentinel
    STORE_SAYS_QUARANTINED = auto()
    STORE_SAYS_ACTIVE = auto()
    SAVED = auto()  # the store has had the incident, and has been read since
    RETEST_ASKED = auto()


class Effect(Enum):
    WIPE = auto()  # call Runtime.wipe
    OPEN_INCIDENT = auto()  # save the quarantine, alert, and probe every other deployment
    START_RETEST = auto()  # in place of any that is under way


# A pair that is not listed changes nothing.
TRANSITIONS: dict[State, dict[Trigger, tuple[State, list[Effect]]]] = {
    State.ACTIVE: {
        Trigger.FINDING: (State.TRIPPED, [Effect.WIPE, Effect.OPEN_INCIDENT]),
        Trigger.STORE_SAYS_QUARANTINED: (State.QUARANTINED, [Effect.WIPE]),
    },
    # A store that says "active" has only not heard yet.
    State.TRIPPED: {
        Trigger.STORE_SAYS_QUARANTINED: (State.QUARANTINED, []),
        Trigger.SAVED: (State.QUARANTINED, []),
    },
    State.QUARANTINED: {
        Trigger.RETEST_ASKED: (State.ON_TRIAL, [Effect.START_RETEST]),
        Trigger.STORE_SAYS_ACTIVE: (State.ACTIVE, []),
    },
    State.ON_TRIAL: {
        Trigger.FINDING: (State.RELAPSED, []),
        Trigger.RETEST_ASKED: (State.ON_TRIAL, [Effect.START_RETEST]),
        Trigger.STORE_SAYS_ACTIVE: (State.ACTIVE, []),
    },
    State.RELAPSED: {
        Trigger.RETEST_ASKED: (State.ON_TRIAL, [Effect.START_RETEST]),
        # The restore did not hear of the finding in time, so that opens a new incident.
        Trigger.STORE_SAYS_ACTIVE: (State.TRIPPED, [Effect.WIPE, Effect.OPEN_INCIDENT]),
    },
}


def transition(state: State, trigger: Trigger) -> tuple[State, list[Effect]]:
    return TRANSITIONS[state].get(trigger, (state, []))
