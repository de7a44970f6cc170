"""Reads which accounts and QOSs each partition allows.

Unless a site sets EnforcePartLimits, Slurm accepts a job that these lists exclude, even with
--test-only. The job then stays pending forever, so we check the lists ourselves.
"""

import contextlib
import functools
import os
import pwd

from cwl_cuda.backends.slurm import client
from cwl_cuda.backends.slurm.jobspec import Options
from cwl_cuda.base.errors import CwlCudaError

_PATIENCE = 20.0


class Access:
    """One cluster's access lists. A list that cannot be read is assumed to allow everyone."""

    def __init__(self, cluster: str | None) -> None:
        self._cluster = cluster

    def barrier(self, partition: str, options: Options) -> str | None:
        """Return the list that excludes a job with these options, as Slurm prints it, or None."""
        lists = self._partitions.get(partition, {})
        for kind, own in (("Accounts", self._account), ("Qos", self._qos)):
            allowed, denied = lists.get(f"Allow{kind}", "ALL"), lists.get(f"Deny{kind}")
            if (allowed == "ALL" and not denied) or not (name := own(options)):
                continue
            if allowed != "ALL" and name.lower() not in allowed.lower().split(","):
                return f"Allow{kind}={allowed}"
            if allowed == "ALL" and name.lower() in str(denied).lower().split(","):
                return f"Deny{kind}={denied}"
        return None

    def _account(self, options: Options) -> str | None:
        named = options.get("--account") or os.environ.get("SBATCH_ACCOUNT")
        return named or next((row[0] for row in self._associations), None)

    def _qos(self, options: Options) -> str | None:
        if named := options.get("--qos") or os.environ.get("SBATCH_QOS"):
            return named
        for _, account, default, allowed in self._associations:
            if account == self._account(options):
                return default or ("normal" if "," in allowed else allowed)
        return None

    @functools.cached_property
    def _partitions(self) -> dict[str, dict[str, str]]:
        argv = ["scontrol", *client.on(self._cluster), "--all", "--oneliner", "show", "partition"]
        rows = [dict(word.partition("=")[::2] for word in line.split()) for line in _lines(argv)]
        return {row.get("PartitionName", ""): row for row in rows}

    @functools.cached_property
    def _associations(self) -> list[list[str]]:
        """The user's associations: default account, account, default QOS and allowed QOSs."""
        config = (line.split() for line in _lines(["scontrol", "show", "config"]))
        cluster = self._cluster or next((w[-1] for w in config if w[:1] == ["ClusterName"]), "")
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            return []
        fields = "format=defaultaccount,account,defaultqos,qos"
        argv = ["sacctmgr", "-nP", "show", "user", user, "withassoc", f"cluster={cluster}", fields]
        return [cells for line in _lines(argv) if len(cells := line.split("|")) == 4]


def _lines(argv: list[str]) -> list[str]:
    with contextlib.suppress(CwlCudaError, OSError):
        return client.run(argv, seconds=_PATIENCE).splitlines()
    return []
