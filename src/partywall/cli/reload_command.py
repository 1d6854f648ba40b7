"""`partywall reload`: has gateways read their config again, through their admin ports."""

from pathlib import Path
from typing import Annotated

import typer

from partywall.cli.admin_access import admin_key, gateways_meant
from partywall.cli.common import AsJson, Data, print_json
from partywall.errors import SetupError, first_line
from partywall.json_values import Json
from partywall.lifecycle.descriptions import describe_reload

_SECONDS_TO_CONNECT = 10


def reload(
    admin_url: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            envvar="PARTYWALL_ADMIN_URL",
            help="A gateway's admin port; repeat it for more. Default: those of all the gateways "
            "on this machine that use the data folder.",
        ),
    ] = None,
    timeout: Annotated[
        int | None, typer.Option(min=1, help="Seconds to wait for each. Default: until it answers.")
    ] = None,
    data: Data = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Only the gateways that read this file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Have running gateways read their config again. If one refuses it, the exit status is 1."""
    import asyncio

    urls = gateways_meant(admin_url, data, config)
    key = admin_key(data, or_from_the_folder=True)
    results = []
    # One after another, so that a config which one of them refuses goes no further.
    for url in urls:
        results.append(result := asyncio.run(_ask(url, key, timeout)))
        if not as_json:
            print(describe_reload(result), flush=True)
        if result["cause"]:
            break
    if as_json:
        print_json(results)
    elif left := urls[len(results) :]:
        print(f"Not asked: {', '.join(left)}")
    raise typer.Exit(1 if results[-1]["cause"] else 0)


async def _ask(url: str, key: str, seconds: int | None) -> Json:
    import aiohttp

    try:
        async with aiohttp.request(
            "POST",
            f"{url.rstrip('/')}/reload",
            headers={"authorization": f"Bearer {key}", "x-partywall-console": "1"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, connect=_SECONDS_TO_CONNECT),
        ) as reply:
            if reply.status in (401, 403):
                raise SetupError(
                    f"{url} did not take the data folder's admin.key, or PARTYWALL_ADMIN_KEY"
                )
            if reply.status not in (200, 409) or reply.content_type != "application/json":
                raise SetupError(f"{url} answered {reply.status}; is it a gateway's admin port?")
            result: Json = await reply.json()
            return result
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise SetupError("--admin-url should be like http://127.0.0.1:9000") from None
    except (aiohttp.ClientError, ValueError) as error:
        raise SetupError(f"no answer from {url}: {first_line(error)}") from error
    except TimeoutError:
        raise SetupError(f"{url} has not answered in time; its reload goes on") from None
