"""A run's temporary folders."""

import os

from cwltool.context import RuntimeContext
from cwltool.stdfsaccess import StdFsAccess

from cwl_cuda.runner.cwl.workspace import open_workspace


def context(**more):
    prefix = f"{os.getcwd()}/"
    return RuntimeContext({"tmpdir_prefix": prefix, "tmp_outdir_prefix": prefix, **more})


def test_a_programs_own_file_access_is_kept():
    class Own(StdFsAccess):
        pass

    with open_workspace(context(make_fs_access=Own)) as workspace:
        assert workspace.context.make_fs_access is Own
