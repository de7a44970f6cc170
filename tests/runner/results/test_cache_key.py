"""Two jobs share a cache entry only if the tool could not tell them apart."""

import itertools
import os
import random
import shutil
from pathlib import Path

import pytest
from cwltool.context import RuntimeContext
from cwltool.load_tool import load_tool
from cwltool.secrets import SecretStore
from support import document, gpus, machine, step, tool, workflow, write

import cwl_cuda
from cwl_cuda.runner.cwl.call import ToolCall
from cwl_cuda.runner.results.checksums import Checksums
from cwl_cuda.runner.results.contents import Contents
from cwl_cuda.runner.results.keying import KeyMaker
from cwl_cuda.runner.results.notes import Notes

CACHE = ("--cachedir", "cache")


def file(path, kind="File", **more):
    return {"class": kind, "location": Path(path).absolute().as_uri(), **more}


def reading(script, kind, requirements=None, **more):
    """Return a tool whose only input, `n`, is not on its command line."""
    return tool(script, gpus() | (requirements or {}), inputs={"n": kind}, **more)


def printed_for(cli, process, items):
    argv = ("--simulate", machine(), *CACHE, document(workflow(each=step(process, items))))
    first, second = cli(*argv), cli(*argv)
    assert first.json == second.json and second.err.count("Using cached") == len(items)
    assert "runs again" not in first.err
    return first.json["each"]


def test_an_input_that_reaches_the_tool_through_a_staged_file(cli):
    listing = [{"entryname": "config", "entry": "seed=$(inputs.n)"}]
    process = reading("cat config", "string", {"InitialWorkDirRequirement": {"listing": listing}})
    assert printed_for(cli, process, "123") == ["seed=1", "seed=2", "seed=3"]


def test_an_input_that_reaches_the_tool_through_a_variable(cli):
    variable = {"EnvVarRequirement": {"envDef": {"SEED": "$(inputs.n)"}}}
    assert printed_for(cli, reading("printf $SEED", "string", variable), "123") == ["1", "2", "3"]


def test_folders_of_one_name(cli):
    folders = [file(Path(write(f"{name}/pod5/reads", name)).parent, "Directory") for name in "AB"]
    process = reading('cat "$1"/*', "Directory", arguments=["$(inputs.n)"])
    assert printed_for(cli, process, folders) == ["A", "B"]


def test_files_of_one_name_in_different_roles(cli):
    a, b = (file(write(f"{name}/model.pdb", name)) for name in "AB")
    pairs = [{"query": x, "target": y} for x, y in itertools.product([a, b], repeat=2)]
    process = reading('cat "$@"', "Any", arguments=["$(inputs.n.query)", "$(inputs.n.target)"])
    assert printed_for(cli, process, pairs) == ["AA", "AB", "BA", "BB"]


def test_standard_input_and_literals(cli):
    literals = [{"class": "File", "contents": text} for text in "ab"]
    assert printed_for(cli, reading("cat", "File", stdin="$(inputs.n.path)"), literals) == [
        "a",
        "b",
    ]


# Each entry is one thing that the tool can see, with the values that it can take.
CHOICES = {
    "word": ["a", "b", "", "1"],
    "number": [1, 2, 1.5],
    "unbound": ["x", "y", None, ["x"], {"x": 1}],
    "reads_name": ["r.fq", "s.fq"],
    "reads": ["ACGT", "ACGA", ""],
    "index": ["i", "j"],
    "mate": ["TTTT", "TTTA"],
    "order": [("reads", "mate"), ("mate", "reads")],
    "folder_name": ["db", "ref"],
    "leaf_name": ["leaf", "sub/leaf", "other"],
    "leaf": ["1", "2"],
    "empty_folder": [None, "empty"],
    "literal": ["one", "two"],
    "staged_text": ["p $(inputs.reads.path)", "q $(inputs.reads.path)"],
    "staged_name": ["config", "sub/config"],
    "staged_file": ["print(1)", "print(2)"],
    "writable": [False, True],
    "variable": ["$(inputs.word)-1", "$(runtime.outdir)"],
    "stdin": [None, "$(inputs.folder.path)", "$(inputs.literal.path)"],
    "stdout": ["out.txt", "$(inputs.number).txt"],
    "command": ["cat", "tac"],
    "shell": [False, True],
    "network": [False, True],
    "image": ["one:1", "one:2"],
    "engine_args": [None, "-v /hg19:/ref", "-v /hg38:/ref"],
    "prologue": ["module load a", "module load b"],
    "gpus": [0, 1, 2],
    "secret": ["hunter2", "hunter3"],
    "preserved": ["C", "de_DE"],
}


def key_of(facts, top, monkeypatch):
    """Lay out a job in its own folder, and return its key as a run would make it."""
    top = Path(top).absolute()
    folder = top / facts["folder_name"]
    write(folder / facts["leaf_name"], facts["leaf"])
    if facts["empty_folder"]:
        (folder / facts["empty_folder"]).mkdir()
    index = file(write(top / "1" / "r.idx", facts["index"]))
    secrets = SecretStore()
    inputs = {name: facts[name] for name in ("word", "number", "unbound")} | {
        "reads": file(
            write(top / "1" / facts["reads_name"], facts["reads"]), secondaryFiles=[index]
        ),
        "mate": file(write(top / "2" / "r.fq", facts["mate"])),
        "folder": file(folder, "Directory"),
        "literal": {"class": "File", "contents": facts["literal"]},
        "secret": secrets.add(facts["secret"]),
    }
    listing = [
        {"entryname": facts["staged_name"], "entry": facts["staged_text"]},
        {"entryname": "token", "entry": "$(inputs.secret)", "writable": facts["writable"]},
        file(write(top / "script.py", facts["staged_file"])),
    ]
    process = {
        "class": "CommandLineTool",
        "requirements": {
            "InitialWorkDirRequirement": {"listing": listing},
            "EnvVarRequirement": {"envDef": {"V": facts["variable"]}},
            "NetworkAccess": {"networkAccess": facts["network"]},
            "DockerRequirement": {"dockerPull": facts["image"]},
            **({"ShellCommandRequirement": {}} if facts["shell"] else {}),
        },
        "inputs": dict.fromkeys(inputs, "Any?"),
        "baseCommand": facts["command"],
        "arguments": [f"$(inputs.{name}.path)" for name in (*facts["order"], "literal")],
        "stdout": facts["stdout"],
        "outputs": {},
    } | ({"stdin": facts["stdin"]} if facts["stdin"] else {})
    monkeypatch.setenv("LANGUAGE", facts["preserved"])
    options = {"basedir": str(top), "secret_store": secrets, "preserve_environment": ["LANGUAGE"]}
    need = cwl_cuda.Need(gpu=cwl_cuda.GpuRequest())
    loaded = load_tool(document(process, name=top / "tool.cwl"), cwl_cuda.loading_context())
    call = ToolCall("step", loaded, inputs, None, RuntimeContext(options))
    step = cwl_cuda.Step(name="step", need=need, fit=cwl_cuda.Fit())
    prologue = write(top / "prologue.sh", facts["prologue"])
    settings = cwl_cuda.Settings(engine_args=facts["engine_args"], slurm_prologue=prologue)
    checksums = Checksums(Notes([], lambda: top / "notes"), lambda: False)
    maker = KeyMaker(settings, Contents(checksums, lambda _: False), remote=True)
    return maker.make(call, step, facts["gpus"]).key.digest


@pytest.mark.parametrize("thing", CHOICES)
def test_random_jobs_differ_by_what_the_tool_sees_and_not_by_where_files_lie(thing, monkeypatch):
    for seed in range(2):
        dice = random.Random(f"{thing} {seed}")
        facts = {name: dice.choice(values) for name, values in CHOICES.items()}
        other = dice.choice([value for value in CHOICES[thing] if value != facts[thing]])
        key = key_of(facts, f"{seed}/here", monkeypatch)
        assert key_of(facts, f"{seed}/far/away", monkeypatch) == key
        shutil.rmtree(f"{seed}/here")
        assert key_of(facts | {thing: other}, f"{seed}/here", monkeypatch) != key


def test_cores_ram_and_limits_count_only_if_the_tool_is_told_of_them(cli, journal):
    silent = document(tool(journal.script()), name="silent.cwl")
    told = document(tool("echo $2", arguments=[{"position": 2, "valueFrom": "$(runtime.ram)"}]))
    for ram in (300, 400):
        changes = ("--for-step", f"*:ram={ram},cores={ram / 400},time={ram}")
        assert cli(*CACHE, *changes, silent).code == 0
        assert cli(*CACHE, *changes, told).printed == str(ram)
    assert len(journal.started) == 1


def test_a_whole_environment_counts_but_for_the_login_sessions_own(cli, monkeypatch):
    argv = (*CACHE, "--preserve-entire-environment", document(tool("echo $GENOME $SSH_TTY")))
    seen = []
    for genome, terminal in (("hg19", "1"), ("hg19", "2"), ("hg38", "3")):
        monkeypatch.setenv("GENOME", genome)
        monkeypatch.setenv("SSH_TTY", terminal)
        seen.append(cli(*argv).printed)
    assert seen == ["hg19 1", "hg19 1", "hg38 3"]


def test_a_checksum_in_the_job_file_is_not_believed(cli):
    path = document(reading("cat $1", "File", arguments=["$(inputs.n)"]))
    job = write("job.json", {"n": file("in", checksum="sha1$" + "0" * 40, size=1)})
    for text in "ab":
        write("in", text)
        os.utime("in", (1, 1))
        assert cli("--simulate", machine(), *CACHE, path, job).printed == text
