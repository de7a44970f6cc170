"""Refuses, and records, any look-up of an outside host by a Python that the tests start."""

import os
import sys


def _refuse(event, args):
    if event == "socket.getaddrinfo" and args[0] not in (None, "localhost", "127.0.0.1", "::1"):
        with open(os.environ["TEST_OUTSIDE_HOSTS"], "a") as log:
            print(args[0], file=log)
        raise OSError(f"the tests reach no outside host, and {args[0]} is one")


def install():
    sys.addaudithook(_refuse)


if __name__ == "sitecustomize" and "TEST_OUTSIDE_HOSTS" in os.environ:
    install()
