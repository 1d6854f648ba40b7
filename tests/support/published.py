"""What commands read of a gateway. That trails what it does, so a test polls for a change."""

from tests.support.clients import eventually, records


def listed(server):
    return records("model", "list", *server.flags)[0]


def once_tested(server):
    """Every model, once admission has passed or refused each."""

    def all_tested():
        models = records("model", "list", *server.flags)
        return all(model["state"] != "starting" for model in models) and models

    return eventually(all_tested)


def incidents(server):
    return records("incident", "list", *server.flags)
