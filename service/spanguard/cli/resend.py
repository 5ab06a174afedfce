"""`spanguard resend`."""

import argparse
import os

from spanguard.cli.client import AdminClient
from spanguard.cli.main import CommandError


def run(arguments: argparse.Namespace) -> int:
    client = AdminClient(arguments, os.environ)
    queued, more = 0, True
    query: dict[str, int] = {}
    while more:
        try:
            step = client.call("POST", "/api/rejected/resend", query=query)
        except CommandError as error:
            raise CommandError(f"{error}; {queued} were queued" if queued else error) from None
        queued, more = queued + step["queued"], step["more"]
        # What the downstream rejects again meanwhile lies past this mark, and is left alone.
        query = {"through": step["through"]}
    print(f"queued {queued} of what was set aside" if queued else "nothing is set aside")
    return 0
