"""What a customer needs to check a receipt."""

from tests.support.clients import call


def public_key(server):
    (only,) = call(server, "/.well-known/partywall.json").json()["keys"]
    return only["key"]
