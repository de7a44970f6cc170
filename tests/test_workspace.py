"""A run's temporary folders."""

import os

import pytest
from cwltool.context import RuntimeContext
from cwltool.stdfsaccess import StdFsAccess

from cwl_cuda.runner.workspace import open_workspace


def context(**more):
    prefix = f"{os.getcwd()}/"
    return RuntimeContext({"tmpdir_prefix": prefix, "tmp_outdir_prefix": prefix, **more})


@pytest.mark.parametrize("name", ["absent", "folder", "link", "link/inner", "folder/", ".", ".."])
def test_a_path_in_a_root_resolves_as_in_plain_cwltool(name):
    with open_workspace(context()) as workspace:
        root = workspace.roots[0]
        os.mkdir(f"{root}/folder")
        os.symlink("folder", f"{root}/link")
        path = f"{root}/{name}"
        assert workspace.context.make_fs_access("").realpath(path) == os.path.realpath(path)


def test_a_programs_own_file_access_is_kept():
    class Own(StdFsAccess):
        pass

    with open_workspace(context(make_fs_access=Own)) as workspace:
        assert workspace.context.make_fs_access is Own
