"""Check the driver, container engines, state folder and site file, and suggest fixes."""

import itertools

from cwl_cuda.base.arguments import attach_arguments
from cwl_cuda.base.errors import CwlCudaError
from cwl_cuda.base.files import check_writable
from cwl_cuda.base.log import printable
from cwl_cuda.base.settings import Settings
from cwl_cuda.base.site import site_files
from cwl_cuda.cli.checks.dump import write_dump
from cwl_cuda.cli.checks.engines import check_engines
from cwl_cuda.cli.checks.findings import FAIL, OK, Finding
from cwl_cuda.cli.checks.host import check_cwltool, check_machine, check_state_folder
from cwl_cuda.cli.checks.image import check_image
from cwl_cuda.cli.checks.slurm import check_slurm
from cwl_cuda.cli.options import PLACEMENT, command_parser, settings_of
from cwl_cuda.placement.choose import load_policy

_SLURM = ("backend", "instance_types", "sbatch", "slurm_memory", "slurm_prologue")


def main(argv: list[str]) -> int:
    """Run the command."""
    options = (*PLACEMENT, "gpu_wait", "gpu_busy_fraction", "engine_args", *_SLURM)
    parser = command_parser("doctor", __doc__, *options)
    parser.add_argument("--image", help="Start this image under a lease, and check its grant.")
    for flag, engine in (("--podman", "podman"), ("--singularity", "apptainer")):
        text = "The engine for --image, in place of Docker."
        parser.add_argument(flag, dest="engine", action="store_const", const=engine, help=text)
    parser.add_argument("--dump", metavar="FILE", help="Write the raw facts, for a bug report.")
    args = parser.parse_args(attach_arguments(argv))
    if args.dump:
        check_writable(args.dump, "dump")
        write_dump(args.dump)
    try:
        settings = settings_of(args)
        load_policy(settings.gpu_policy)
        site = Finding(
            OK, "site file", ", ".join(site_files(settings.gpu_config)) or "none is in use"
        )
    except CwlCudaError as error:
        settings = Settings(machine=args.machine, simulate=None if args.machine else args.simulate)
        site = Finding(FAIL, "options and site file", str(error))
    failed, here = False, (check_machine(settings), check_state_folder(), check_engines())
    for level, subject, text in itertools.chain(
        [site],
        check_cwltool(),
        *([check_slurm(settings)] if settings.backend in ("slurm", "srun") else here),
        check_image(settings, args.engine or "docker", args.image) if args.image else (),
    ):
        print(printable(f"{level:5}{subject}: {text}"), flush=True)
        failed |= level == FAIL
    return int(failed)
