"""Running workflows: what steps get, and when."""

import json
import os
import re
import sys
from pathlib import Path

import psutil
import pytest
from support import (
    CPUS,
    EXAMPLES,
    PLACEMENT,
    VERSIONS,
    await_file,
    document,
    gpus,
    host_machine,
    javascript,
    machine,
    step,
    tool,
    two_cpus,
    until,
    workflow,
    write,
)

AFFINITY = "grep Cpus_allowed_list /proc/self/status | cut -f2"


@pytest.mark.parametrize("version", VERSIONS)
def test_cwltool_enable_ext_uses_every_gpu_and_never_shares_one(spawn, journal, version):
    each = tool(journal.script(journal.barrier(4)), gpus())
    path = document(workflow(each=step(each, range(8))), version)
    argv = ("--enable-ext", "--simulate", machine(), "--parallel", path)
    result = spawn(*argv, program="cwltool").result()
    assert {out.strip() for out in result.json["each"]} == {"GPU-a", "GPU-b", "GPU-c", "GPU-d"}
    assert (journal.most_at_once, journal.collisions) == (4, [])
    assert len(re.findall(r"\[job \S+\] got 1 simulated GPU: GPU \d", result.err)) == 8
    assert result.err.count("--steps-per-gpu") == 1


def test_a_serial_run_runs_one_step_at_a_time(cli, journal):
    path = document(workflow(each=step(tool(journal.script("sleep 0.1"), gpus()), range(3))))
    assert len(cli("--simulate", machine(), path).json["each"]) == 3
    assert (journal.started, journal.most_at_once) == (["0", "1", "2"], 1)


def test_a_gpu_step_sees_its_grant(cli):
    script = 'echo "$CWL_CUDA_DEVICES $CUDA_VISIBLE_DEVICES $CWL_CUDA_CPUS"; ' + AFFINITY
    seen = cli("--simulate", machine(), document(tool(script, gpus(2)))).printed.split()
    assert seen[:3] == ["GPU-a,GPU-b", "GPU-a,GPU-b", "0-7"]
    assert (
        seen[3] == Path("/proc/self/status").read_text().split("Cpus_allowed_list:")[1].split()[0]
    )


def test_a_step_without_a_request_has_plain_cwltools_environment(cli, spawn):
    path = document(tool("env | cut -d= -f1 | sort"))
    assert (
        cli("--simulate", machine(), path).printed
        == spawn(path, program="cwltool").result().printed
    )


@two_cpus
def test_without_a_container_a_step_and_its_children_are_bound(cli):
    path = document(tool(f'sh -c "{AFFINITY}"', gpus(), {PLACEMENT: {"policy": "first"}}))
    assert cli("--machine", machine(cpus=CPUS[1::-1]), path).printed == str(CPUS[1])
    assert sorted(os.sched_getaffinity(0)) == CPUS


def test_cpus_outside_the_runners_own_leave_the_step_unpinned(cli):
    result = cli("--machine", machine(cpus=(9000, 9001)), document(tool(requirements=gpus())))
    assert result.printed == "GPU-a" and "unpinned: the CPUs next to the GPUs (9000)" in result.err


@two_cpus
def test_the_runners_own_cpuset_limits_the_binding(spawn):
    both = f"{CPUS[0]},{CPUS[1]}"
    argv = ("--machine", machine(cpus=(both, both)), document(tool(AFFINITY, gpus())))
    assert spawn("-c", CPUS[1], "cwl-cuda", *argv, program="taskset").result().printed == str(
        CPUS[1]
    )


def test_strict_memory_binding_without_a_container(cli):
    if not os.path.exists("/usr/bin/numactl") or not os.path.exists("/proc/self/numa_maps"):
        pytest.skip("needs numactl, and a kernel with NUMA")
    path = document(
        tool("head -1 /proc/self/numa_maps", gpus(), {PLACEMENT: {"memoryBinding": "strict"}})
    )
    assert " bind:" in cli("--machine", host_machine(), path).printed


def test_exclusive_steps_never_share_a_core(cli, journal):
    script = f'{journal.script(journal.barrier(4))} >/dev/null; echo "$CWL_CUDA_CPUS"'
    each = tool(script, gpus() | {"ResourceRequirement": {"coresMin": 3}})
    argv = ("--simulate", machine(), "--parallel", "--cpu-binding", "exclusive")
    outputs = cli(*argv, document(workflow(each=step(each, range(4))))).json["each"]
    assert sorted(out.split()[-1] for out in outputs) == ["0-2", "11-13", "3-5", "8-10"]


@pytest.mark.parametrize(
    ("hint", "variable", "option", "environment", "site", "right"),
    [
        (None, None, None, None, None, "GPU-a,GPU-b"),
        (None, None, None, None, "spread", "GPU-a,GPU-c"),
        (None, None, None, "pack", "spread", "GPU-a,GPU-b"),
        (None, None, "spread", "pack", None, "GPU-a,GPU-c"),
        (None, "SPREAD", "pack", None, None, "GPU-a,GPU-c"),
        ("pack", "SPREAD", "spread", None, None, "GPU-a,GPU-b"),
    ],
)
def test_the_nearest_policy_wins(
    cli, monkeypatch, hint, variable, option, environment, site, right
):
    hints = {PLACEMENT: {"policy": hint}}
    if variable:
        hints["EnvVarRequirement"] = {"envDef": {"NVIDIA_TOPO_POLICY": variable}}
    monkeypatch.setenv("CWL_CUDA_GPU_POLICY", environment or "")
    write("config/cwl-cuda/config.yml", {"version": 1, "gpu-policy": site})
    options = ["--gpu-policy", option] if option else []
    path = document(tool(requirements=gpus(2), hints=hints))
    assert cli("--simulate", machine(), *options, path).printed == right


@pytest.mark.parametrize("mode", [[], ["--parallel"]])
def test_a_range_gets_the_most_or_the_least(cli, mode):
    path = document(workflow(each=step(tool(requirements=gpus(1, 3)), range(3))))
    for option, count in (("max", 3), ("min", 1)):
        outputs = cli("--simulate", machine(), "--gpu-count", option, *mode, path).json["each"]
        assert [out.count("GPU") for out in outputs] == [count] * 3


def test_an_unmet_hint_gets_what_exists_and_one_warning(cli):
    path = document(workflow(each=step(tool(hints=gpus(6)), range(3))))
    result = cli("--simulate", machine(), path)
    assert [out.count("GPU") for out in result.json["each"]] == [4] * 3
    assert result.warnings == 1
    assert cli("--simulate", machine(), "--require-gpus", path).refused("only 4 GPUs can serve")


def test_without_a_driver_a_hint_runs_and_a_requirement_is_refused(cli, nvml):
    nvml.set(init_error=9)
    result = cli(document(tool('echo "[${CUDA_VISIBLE_DEVICES-unset}]"', hints=gpus())))
    assert (result.printed, result.warnings) == ("[]", 1)
    assert cli(document(tool(requirements=gpus()))).refused("Driver Not Loaded", "--simulate")
    optional = cli(document(tool(requirements=gpus(0, 2))))
    assert (optional.printed, optional.warnings) == ("", 0)


def test_a_version_mismatch_keeps_the_drivers_words(cli, nvml):
    nvml.set(init_error=18)
    assert cli(document(tool(requirements=gpus()))).refused(
        "Driver/library version mismatch", "Reboot"
    )


def test_the_topology_is_discovered_once_and_only_for_gpu_steps(cli, nvml):
    nvml.set({}, {})
    assert cli("--parallel", document(workflow(each=step(tool(), range(3))))).code == 0
    assert nvml.calls == []
    assert (
        cli("--parallel", document(workflow(each=step(tool(requirements=gpus()), range(6))))).code
        == 0
    )
    assert (
        nvml.calls.count("nvmlInit") == nvml.calls.count("nvmlDeviceGetTopologyCommonAncestor") == 1
    )


def test_a_last_step_that_cannot_fit_stops_the_first(cli, journal):
    last = step(workflow(inner=step(tool(requirements=gpus(9)))), after="first", out=["inner_"])
    process = workflow(first=step(tool(journal.script())), last=last) | {"outputs": {}}
    assert cli("--simulate", machine(), document(process)).refused("step last/inner cannot run")
    assert journal.started == []


@pytest.mark.parametrize("wanted", [False, True])
def test_an_impossible_step_may_be_switched_off(cli, journal, wanted):
    last = step(tool(requirements=gpus(9)), after="first", when="$(inputs.wanted)")
    last["in"]["wanted"] = {"default": wanted}
    process = workflow(first=step(tool(journal.script())), last=last) | {"outputs": {}}
    result = cli("--simulate", machine(), document(process))
    assert (result.code, journal.started) == (int(wanted), ["0"])
    assert "Unless its `when` is false" in result.err


def test_an_expression_is_checked_when_its_step_is_ready(cli, journal):
    each = step(tool(journal.script(), gpus("$(inputs.n)")), [2, 9])
    assert cli("--simulate", machine(), document(workflow(each=each))).refused("9 GPUs")
    assert journal.started == ["2"]


def test_a_long_steps_memory_is_logged_with_its_childrens(cli):
    script = (
        f"{sys.executable} -c 'import time; held = b\"x\" * 200 * 2**20; time.sleep(2.5)'; true"
    )
    assert int(re.search(r"Max memory used: (\d+)MiB", cli(document(tool(script))).err)[1]) >= 200


def test_parallel_max_is_a_budget_of_cores(cli, journal):
    each = tool(
        journal.script(journal.barrier(2)), gpus() | {"ResourceRequirement": {"coresMin": 2}}
    )
    argv = ("--simulate", machine(), "--parallel", document(workflow(each=step(each, range(6)))))
    assert cli("--parallel-max", 5, *argv).code == 0
    assert journal.most_at_once == 2
    assert cli("--parallel-max", 1, *argv).refused("2 cores", "--parallel-max")


def test_parallel_budgets_ram(cli, journal):
    most = {"ResourceRequirement": {"ramMin": psutil.virtual_memory().total * 6 // 10 // 2**20}}
    path = document(workflow(each=step(tool(journal.script("sleep 0.1"), most), range(3))))
    assert (cli("--parallel", path).code, journal.most_at_once) == (0, 1)
    huge = document(tool(requirements={"ResourceRequirement": {"ramMin": 2**30}}))
    assert cli("--parallel", huge).refused("MiB of RAM")
    assert cli(huge).code == 0


def test_a_cpu_step_is_not_held_behind_a_gpu_wait(cli, journal):
    waits = step(tool(journal.script(await_file("cpu-ran")), gpus()), range(3))
    cpu = step(tool(f"touch {Path('cpu-ran').absolute()}"), after="gate")
    # The gate makes the CPU step ready only once the GPU is taken, in any order of the steps.
    process = workflow(gpu=waits, gate=step(tool(journal.barrier(1))), cpu=cpu)
    assert cli("--simulate", machine(1), "--parallel", document(process)).code == 0
    assert journal.most_at_once == 1


@pytest.mark.parametrize(
    ("placement", "options", "together"),
    [
        ({"share": True, "vramMin": 13000}, [], 3),
        ({}, ["--steps-per-gpu", 2], 2),
        ({"vramMin": 20000}, ["--steps-per-gpu", 4], 2),
        ({"share": False}, ["--steps-per-gpu", 4], 1),
        ({"share": True}, [], 1),
    ],
)
def test_sharing_is_bounded(cli, journal, placement, options, together):
    each = tool(
        journal.script(journal.barrier(together) + "; sleep 0.1"), gpus(), {PLACEMENT: placement}
    )
    path = document(workflow(each=step(each, range(6))))
    assert cli("--simulate", machine(1), "--parallel", *options, path).code == 0
    assert journal.most_at_once == together


def test_link_min_waits_for_a_joined_set(cli, journal):
    pair = tool(journal.script("sleep 0.1"), gpus(2), {PLACEMENT: {"linkMin": "nvlink"}})
    links = [
        ["X", "SYS", "SYS", "SYS"],
        ["SYS", "X", "SYS", "SYS"],
        ["SYS", "SYS", "X", "NV4"],
        ["SYS", "SYS", "NV4", "X"],
    ]
    path = document(workflow(each=step(pair, range(3))))
    assert set(cli("--simulate", machine(links=links), "--parallel", path).json["each"]) == {
        "GPU-c,GPU-d\n"
    }


@pytest.mark.parametrize(("mask", "right"), [("2,3", "GPU-c,GPU-d"), ("GPU-d,2", "GPU-d,GPU-c")])
def test_an_inherited_mask_is_the_pool_in_its_order(cli, monkeypatch, mask, right):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    process = workflow(
        ones=step(tool(requirements=gpus()), range(6)), all=step(tool(requirements=gpus(1, 4)))
    )
    outputs = cli("--machine", host_machine(), "--parallel", document(process)).json
    assert {out.strip() for out in outputs["ones"]} <= {"GPU-c", "GPU-d"}
    assert outputs["all"].strip() == right


def test_an_empty_mask_is_named_and_a_simulation_ignores_it(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = document(tool(requirements=gpus()))
    assert cli("--machine", machine(), path).refused("CUDA_VISIBLE_DEVICES is empty")
    assert cli("--simulate", machine(), path).printed == "GPU-a"


@pytest.mark.parametrize(
    ("job_gpus", "mask", "right"),
    [
        ("", "3,2", "GPU-d,GPU-c 3,2"),
        ("2,3", "0,1", "GPU-c,GPU-d 0,1"),
        ("2,3", "2,3", "GPU-c,GPU-d 2,3"),
    ],
)
def test_gpu_ids_are_the_indices_that_cuda_knows(cli, monkeypatch, job_gpus, mask, right):
    monkeypatch.setenv("SLURM_JOB_GPUS", job_gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    path = document(
        tool('echo "$CWL_CUDA_DEVICES $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"', gpus(2))
    )
    assert (
        cli("--machine", host_machine(), "--gpu-ids", "index", path).printed
        == f"{right} PCI_BUS_ID"
    )


def test_isolate_gpus_hides_them_from_other_steps(cli):
    path = document(tool('echo "[${CUDA_VISIBLE_DEVICES-unset}]"'))
    assert (cli(path).printed, cli("--isolate-gpus", path).printed) == ("[unset]", "[]")


def test_mig_instances_go_one_to_a_step_and_never_with_their_parent(cli, nvml, journal):
    parts = [
        {"uuid": f"MIG-{n}", "name": "A100 MIG 3g.20gb", "memory_mib": 20000, "instance": n}
        for n in (1, 2)
    ]
    nvml.set({"mig": parts})
    each = step(tool(journal.script(journal.barrier(2)), gpus(1, 2)), range(4))
    outputs = cli("--parallel", "--parallel-max", 4, document(workflow(each=each))).json["each"]
    assert ({out.strip() for out in outputs}, journal.collisions) == ({"MIG-1", "MIG-2"}, [])
    assert cli(document(tool(requirements=gpus(2)))).refused("only one MIG instance")


def test_what_a_pasted_matrix_does_not_say_is_warned_of_once(cli):
    topo = write("topo.txt", "\tGPU0\tGPU1\nGPU0\t X \tNV2\nGPU1\tNV2\t X \n")
    process = workflow(
        a=step(tool(requirements=gpus(2)), range(2)), b=step(tool(requirements=gpus(cudaVram=9)))
    )
    result = cli("--simulate", topo, document(process))
    assert (result.code, result.warnings) == (0, 1) and "not checked" in result.err


def test_on_error_continue_runs_all_that_does_not_depend_on_the_failure(cli, journal):
    process = workflow(
        bad=step(tool("exit 1", gpus())),
        after_bad=step(tool(journal.script(name="after_bad")), after="bad"),
        slow=step(tool(journal.script("sleep 0.3", "slow"), gpus())),
        after_slow=step(tool(journal.script(name="after_slow"), gpus()), after="slow"),
    )
    result = cli("--simulate", machine(), "--parallel", "--on-error", "continue", document(process))
    assert (result.code, journal.started) == (1, ["slow", "after_slow"])
    assert "GPU" in result.partial["after_slow"]


@pytest.mark.parametrize(
    "broken",
    [
        {"baseCommand": "no-such-program"},
        {"stdout": "/absolute"},
        {"outputs": {"out": {"type": "File", "outputBinding": {"glob": "none"}}}},
    ],
)
def test_a_gpu_comes_back_however_its_step_fails(cli, journal, broken):
    steps = {
        "bad": step(tool(requirements=gpus()) | broken, range(2)),
        "good": step(tool(journal.script(), gpus()), range(2)),
    }
    result = cli(
        "--simulate",
        machine(1),
        "--parallel",
        "--on-error",
        "continue",
        document(workflow(**steps)),
    )
    assert (result.code, journal.started, os.listdir("state")) == (1, ["0", "1"], [])


@javascript
def test_a_gpu_is_free_while_its_step_collects_outputs(spawn, journal):
    slow = tool(journal.script(), gpus())
    slow["requirements"]["InlineJavascriptRequirement"] = {}
    slow["outputs"]["out"]["outputBinding"]["outputEval"] = "${while (true) {}}"
    path = document(workflow(each=step(slow, range(2))))
    run = spawn("--simulate", machine(1), "--parallel", "--disable-js-validation", path)
    until(lambda: len(journal.started) == 2)
    assert run.poll() is None


@javascript
def test_loops_and_scattered_subworkflows_run_in_parallel(cli, journal):
    inner = workflow(one=step(tool(journal.script(journal.barrier(4)), gpus())))
    inner |= {"inputs": {"n": "Any"}, "outputs": {"out": inner["outputs"]["one_"]}}
    loop = {
        "loopWhen": "$(inputs.n < 3)",
        "loop": {"n": {"valueFrom": "$(inputs.n + 1)"}},
        "outputMethod": "all",
    }
    looped = step(tool(requirements=gpus()), after="each", requirements={"cwltool:Loop": loop})
    looped["in"]["n"] = {"default": 0}
    features = {"InlineJavascriptRequirement": {}, "StepInputExpressionRequirement": {}}
    path = document(workflow(features, each=step(inner, range(6)), looped=looped))
    outputs = cli("--simulate", machine(), "--parallel", "--disable-js-validation", path).json
    assert (len(outputs["each"]), len(outputs["looped"]), journal.collisions) == (6, 3, [])


def test_a_dependency_resolvers_wrapper_passes_the_grant_on():
    from cwltool.context import RuntimeContext
    from cwltool.factory import Factory

    import cwl_cuda

    class Resolver:
        def build_job_script(self, builder, command):
            return "#!/bin/bash\npython3 run_job.py job.json\n"

    executor = cwl_cuda.GpuExecutor(cwl_cuda.Settings(simulate=machine()))
    context = RuntimeContext({"job_script_provider": Resolver()})
    run = Factory(executor, cwl_cuda.loading_context(), context).make(
        document(tool(requirements=gpus(2)))
    )
    assert run() == {"out": "GPU-a,GPU-b\n"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("which-gpu", "GPUs GPU-sim-0"),
        ("two-gpus", "2 GPUs: GPU-sim-0,GPU-sim-1"),
        ("scatter", "s12: GPUs"),
        ("cpu-then-gpu", "result.txt"),
    ],
)
def test_the_examples_run(cli, name, words):
    result = cli("--simulate", "dgx-a100", "--parallel", EXAMPLES / f"{name}.cwl")
    assert words in json.dumps(result.json) and not result.warnings


def test_the_cuda_example_is_planned_with_its_memory(cli):
    steps = cli("plan", "--json", "--simulate", "dgx-a100", EXAMPLES / "cuda-work.cwl").json[
        "steps"
    ]
    assert steps[0]["runtime_constraints"]["gpu"]["vram"] == 2**30
