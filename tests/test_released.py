"""What a release offered, and what it wrote, works with today's code. These tests stay for good."""

import fcntl
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from released.install import OFFLINE, in_history, install
from support import TESTS, await_file, document, gpus, machine, step, tool, until, workflow, write

import cwl_cuda

COMMIT = "6cc543d"
RELEASE = TESTS / "released" / COMMIT
WHERE = ("--simulate", RELEASE / "machine.json")
SITE_OPTIONS = {
    "gpu_policy": "spread",
    "gpu_count": "min",
    "steps_per_gpu": 2,
    "gpu_ids": "index",
    "cpu_binding": "exclusive",
    "memory_binding": "strict",
    "require_gpus": True,
    "isolate_gpus": True,
    "gpu_wait": 30,
    "gpu_busy_fraction": 0.25,
    "scrub_gpus": True,
    "gpu_report": "run.json",
    "backend": "slurm",
    "instance_types": "menu.yml",
    "preemptible": True,
    "reserve_ram": 512,
    "reserve_ram_per_core": 64,
    "slurm_max_jobs": 7,
}


def stored(name):
    return json.loads((RELEASE / name).read_text())


def accepts_old_calls(old, new):
    """Old parameters keep their names, defaults and places, and new ones have defaults."""
    places = [[word for word in words if not word.startswith("*")] for words in (old, new)]
    return (
        set(old) <= set(new)
        and places[1][: len(places[0])] == places[0]
        and all("=" in word for word in set(new) - set(old))
    )


def test_names_signatures_options_variables_and_json_keys(spawn):
    old = stored("interface.json")
    new = spawn(TESTS / "released/interface.py", program=sys.executable).result().json
    assert old["python"].keys() - new["python"].keys() == set()
    assert [
        name
        for name, parameters in old["python"].items()
        if not accepts_old_calls(parameters, new["python"][name])
    ] == []
    assert set(old["step_variables"]) - set(new["step_variables"]) == set()
    for kind in ("options", "json_keys"):
        lost = {name: set(words) - set(new[kind][name]) for name, words in old[kind].items()}
        assert not any(lost.values()), lost


def test_its_options_as_variables(monkeypatch):
    options = SITE_OPTIONS | {"machine": "host.json", "gpu_config": write("empty.yml", "")}
    for name, value in options.items():
        monkeypatch.setenv(f"CWL_CUDA_{name.upper()}", str(value))
    assert cwl_cuda.Settings.load().given() == options


def test_its_site_file(cli):
    settings = cwl_cuda.Settings.load(gpu_config=RELEASE / "site.yml")
    assert {name: getattr(settings, name) for name in SITE_OPTIONS} == SITE_OPTIONS
    placed = cli("place", "--json", "-n", 3, *WHERE, "--gpu-config", RELEASE / "site.yml").json
    assert (placed["indices"], placed["numa_nodes"]) == ([1, 2, 3], [1])


def test_its_machine_file(cli):
    assert holds(cli("devices", "--json", *WHERE).json, stored("machine.json"))


def holds(new, old):
    """Tell whether some JSON has all of an older one's values. It may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_its_run_report(cli):
    from cwl_cuda.report.record import read_report

    read_report(str(RELEASE / "report.json")).write("again.json")
    assert holds(json.loads(Path("again.json").read_text()), stored("report.json"))
    assert "align" in cli("report", RELEASE / "report.json", "--html", "page.html").out


def test_its_lease_record(cli):
    first, second = sorted((RELEASE / "leases").iterdir())
    os.mkdir("state", 0o1700)
    os.link(shutil.copy(first, "state"), f"state/{second.name}")
    with open(f"state/{first.name}") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        held = [gpu["holders"] for gpu in cli("status", "--json", *WHERE).json["gpus"]]
        assert [[holder["step"] for holder in each] for each in held] == [[], [], ["sh"], ["sh"]]
        assert cli(*WHERE, document(tool(requirements=gpus(1, 4)))).printed == "GPU-b"


def test_its_slurm_step_file(spawn):
    for name in ("step.json", "machine.json"):
        shutil.copy(RELEASE / name, name)
    assert spawn("-m", "cwl_cuda.backends.slurm.node", ".", program="python").result().code == 0
    assert Path("out.txt").read_text() == "hello GPU-c,GPU-d\n"


def test_its_cache_folder(cli):
    shutil.copytree(RELEASE / "cache", "cache")
    assert cli(*WHERE, "--cachedir", "cache", RELEASE / "cached.cwl").code == 0
    for name in ("cpu.txt", "gpu.txt"):
        (cached,) = (RELEASE / "cache").glob(f"*/{name}")
        assert Path(name).read_text() == cached.read_text()


SECOND = TESTS / "released/0d69b59"


@pytest.fixture
def rerun(cli):
    """Copy the second release's folder, and return a function that runs its workflow there."""
    shutil.copytree(SECOND, ".", dirs_exist_ok=True)
    return lambda: cli("--simulate", "dgx-a100", "--cachedir", "cache", "cached.cwl", "job.yml")


def old_files():
    files = (path for path in Path("cache").rglob("*") if "cwl-cuda-" not in str(path))
    return {path: (path.read_text(), path.stat().st_ctime_ns) for path in files if path.is_file()}


def test_a_sound_old_entry_is_a_hit_and_a_colliding_one_is_not_served(rerun):
    before, result = old_files(), rerun()
    assert [Path(file["path"]).read_text() for file in result.json["by_seed"]] == [
        "1\n",
        "2\n",
        "3\n",
    ]
    for name in ("liver.txt", "second.txt"):
        (cached,) = (SECOND / "cache").glob(f"*/{name}")
        assert Path(name).read_text() == cached.read_text()
    assert result.err.count("runs again") == result.err.count("leaves out the input seed") == 1
    again = rerun()
    assert (again.err.count("Using cached"), again.warnings, old_files()) == (5, 0, before)


def test_an_old_entry_that_is_edited_after_its_first_use_is_a_miss(rerun):
    rerun()
    next(Path("cache").glob("*/second.txt")).write_text("edited")
    assert "second.txt has changed" in rerun().err and "ACGT" in Path("second.txt").read_text()
    assert rerun().err.count("Using cached") == 5 and "ACGT" in Path("second.txt").read_text()


def test_the_second_releases_history_and_report(cli, monkeypatch):
    from cwl_cuda.report.record import read_report

    read_report(str(SECOND / "report.json")).write("again.json")
    old = json.loads((SECOND / "report.json").read_text())
    assert holds(json.loads(Path("again.json").read_text()), old)
    (lines,) = (SECOND / "history").iterdir()
    write(f"history/{lines.name.replace('.0.', f'.{os.geteuid()}.')}", lines.read_text())
    rows = cli("usage", "--simulate", "dgx-a100", "--by", "step", "--json").json["rows"]
    assert {row["name"].rpartition(" ")[2]: row["steps"] for row in rows} == {
        "colliding": 1,
        "second": 1,
    }


def test_its_example_plugin(spawn, monkeypatch):
    source = shutil.copytree(RELEASE / "plugin", "./plugin")
    pip = ("-m", "pip", "install", *OFFLINE, "--target", "installed", source)
    assert spawn(*pip, program=sys.executable).result().code == 0
    monkeypatch.setenv("PYTHONPATH", f"{Path('installed').absolute()}:{os.environ['PYTHONPATH']}")
    plugins = ("--gpu-policy", "smallest", "--backend", "billed")
    result = spawn(*WHERE, *plugins, document(tool(requirements=gpus(2)))).result()
    assert result.printed == "GPU-b,GPU-c"
    assert json.loads(Path("gpu-bill.jsonl").read_text())["gpu_seconds"] > 0


@pytest.mark.history
@pytest.mark.skipif(not in_history(COMMIT), reason="needs git's history")
def test_the_release_and_today_share_four_gpus_and_a_cache(spawn, journal):
    env, *released = install(COMMIT, "release")
    where = ("--simulate", machine(), "--parallel")
    found = spawn(*released, "python", "-c", "import cwl_cuda; print(cwl_cuda)", program=env)
    assert "/release/cwl_cuda/" in found.result().out

    def scatter(name):
        script = journal.script(f"{await_file('go')}; sleep 0.1", name)
        each = tool(script, gpus("$(inputs.n.gpus)"))
        items = [{"number": n, "gpus": 1 + n % 3} for n in range(12)]
        each["inputs"]["n"]["inputBinding"]["valueFrom"] = "$(self.number)"
        return document(workflow(each=step(each, items)), name=f"{name}.cwl")

    old = spawn(*released, "cwl-cuda", *where, "--cachedir", "cache", scatter("old"), program=env)
    until(lambda: journal.started)
    new = spawn(*where, scatter("new"))
    new.await_log("is held by step")
    write("go", "")
    first = old.result().json
    assert new.result().code == 0 and journal.collisions == []
    assert sorted(journal.started) == ["new"] * 12 + ["old"] * 12
    assert "old" in journal.started[journal.started.index("new") :]  # they took turns
    assert spawn(*where, "--cachedir", "cache", "old.cwl").result().json == first
    assert len(journal.started) == 24
