"""Reading sheets. A tool that prints its inputs shows what each sample was given."""

import json
from pathlib import Path

import pytest
from support import NAMESPACES, document, javascript, sheet, tool, workflow, write

INPUTS = {
    "Sample": "string",
    "label": {"type": "string", "default": "none"},
    "count": "int?",
    "rate": "float?",
    "fast": "boolean?",
    "mode": ["null", {"type": "enum", "symbols": ["wgs", "exome"]}],
    "reads": "File[]?",
    "mates": "File[]?",
    "folder": "Directory?",
}
CLEAN = "sample,label,count,rate\nZoë,007,8,0.5\nS2,b,9,1.25\n"


def echo(inputs=INPUTS, **more):
    binding = {"outputEval": "$(inputs)"}
    outputs = {"seen": {"type": "Any", "outputBinding": binding}}
    return tool(":", inputs=inputs, outputs=outputs, **more)


@pytest.fixture
def seen(cli):
    def run(*rows, process=None, job=None):
        argv = [document(process or echo()), *([write("job.json", job)] if job else [])]
        return {name: each["seen"] for name, each in cli(*sheet(*rows), *argv).json.items()}

    return run


def names(files):
    return [each["basename"] for each in files]


def test_cells_are_read_by_their_inputs_types_in_any_letter_case(seen):
    found = seen("SAMPLE,Label,count,rate,fast,mode", "007,010,8.0,1e-3,TRUE,Exome")["007"]
    wanted = {"Sample": "007", "label": "010", "count": 8, "rate": 0.001, "fast": True}
    assert found.items() >= (wanted | {"mode": "exome"}).items()


def test_an_empty_cell_leaves_the_jobs_value_or_the_default(seen):
    found = seen("sample,label,count", "a,,", "b,x,2", job={"count": 5})
    assert [(each["label"], each["count"]) for each in found.values()] == [("none", 5), ("x", 2)]


def test_a_number_stays_text_where_text_is_allowed_and_it_would_change(seen):
    found = seen("sample,id", "a,007", "b,7", process=echo({"id": ["int", "string"]}))
    assert [each["id"] for each in found.values()] == ["007", 7]


def test_paths_are_relative_to_the_sheet(cli):
    write("data/a #1%.fq", "A")
    write("data/db/x", "")
    options = sheet("sample,reads,folder", "a,a #1%.fq,db/", name="data/samples.csv")
    found = cli(*options, "--relax-path-checks", document(echo())).json["a"]["seen"]
    assert Path(found["reads"][0]["path"]).read_text() == "A"
    assert names(found["folder"]["listing"]) == ["x"]


@pytest.mark.parametrize("version", ["v1.0", "v1.1", "v1.2"])
def test_lanes_reach_an_array_in_order_with_their_secondary_files(cli, version):
    """Only the tool declares the secondary files and the format, as in many published pipelines."""
    for name in ("z.bam", "z.bam.bai", "a.bam", "a.bam.bai", "b.bam", "b.bam.bai"):
        write(name, f"{name}\n")
    port = {"type": "File[]", "secondaryFiles": [".bai"], "format": "cwltool:bam"}
    cat = tool('for f; do cat "$f" "$f.bai"; done', inputs={"reads": port | {"inputBinding": {}}})
    process = workflow(cat={"run": cat, "in": {"reads": "reads"}, "out": ["out"]})
    path = document(process | {"inputs": {"reads": "File[]"}}, version)
    found = cli(*sheet("sample,reads", "s,z.bam", "t,b.bam", "s,a.bam"), path).json
    assert found["s"]["cat_"].split() == ["z.bam", "z.bam.bai", "a.bam", "a.bam.bai"]
    assert found["t"]["cat_"].split() == ["b.bam", "b.bam.bai"]


@javascript
def test_a_missing_secondary_file_is_found_before_the_run(cli):
    write("a.bam", "")
    port = {"type": "File", "secondaryFiles": ['$(self.nameroot + ".bai")', ".md5?"]}
    path = document(echo({"bam": port}, requirements={"InlineJavascriptRequirement": {}}))
    result = cli(*sheet("sample,bam", "a,a.bam"), path)
    assert result.refused("row 2, column bam", "a.bai") and "md5" not in result.err


def test_of_several_formats_the_job_file_chooses(cli, seen):
    write("a.fq", "")
    process = echo({"reads": {"type": "File", "format": ["cwltool:fq", "cwltool:bam"]}})
    assert cli(*sheet("sample,reads", "a,a.fq"), document(process)).refused("in the job file")
    chosen = NAMESPACES["cwltool"] + "bam"
    job = {"reads": {"class": "File", "path": "a.fq", "format": chosen}}
    assert (
        seen("sample,reads", "a,a.fq", process=process, job=job)["a"]["reads"]["format"] == chosen
    )


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", " , ").replace("007", ' "007" ').encode(),
        CLEAN.replace("\n", ",,\n,,,,,\n\n").encode(),
        f'Sample\n"Cohort 3, sample list",,\n\n{CLEAN}'.encode(),
        f"sep=,\n{CLEAN}".replace("S2", "sample,label,count,rate\nS2").encode(),
    ],
    ids=["bom", "utf-16", "windows", "semicolons", "cr", "spaces", "empty", "title", "joined"],
)
def test_a_sheet_as_spreadsheets_save_it(cli, data):
    Path("s.csv").write_bytes(data)
    result = cli("--samples", "s.csv", document(echo()))
    rows = [
        [s["seen"][k] for k in ("Sample", "label", "count", "rate")] for s in result.json.values()
    ]
    assert rows == [["Zoë", "007", 8, 0.5], ["S2", "b", 9, 1.25]] and not result.warnings


def test_every_error_is_listed_with_its_row_and_column_and_nothing_runs(cli, journal):
    write("a.fq", "")
    process = tool(journal.script(), inputs=INPUTS | {"depth": "int"})
    rows = ["sample,depth,reads,label", "a,1,a.fq,x", "", "a,1,gone.fq,y", "b,ten,,", "c,,,"]
    assert cli(*sheet(*rows), document(process)).refused(
        "4 problems",
        "row 4, column reads",
        "gone.fq: No such file",
        "row 4, column label: it disagrees with row 2",
        "row 5, column depth: 'ten' is not a whole number",
        "row 6, column depth: the cell is empty",
    )
    assert not journal.started and not Path("out").exists()


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["sample,count", ",1"], "row 2, column sample: the sample has no name"),
        (["sample", "a/b"], "'a/b' cannot name"),
        (["sample", ".."], "'..' cannot name"),
        (["sample", "_RUN"], "'_RUN' cannot name"),
        (["sample", "x" * 201], "longer than 200 bytes"),
        (["sample", "ab", "Ab"], "'Ab' differs from 'ab' in row 2 only in letter case"),
        (["sample,raeds", "a,x"], "Did you mean reads?"),
        (["sample,count,COUNT", "a,1,2"], "has this column twice"),
        (["name,count", "a,1"], "a column called sample"),
        (["sample,count"], "no samples"),
        ([], "is empty"),
        (["sample;rate", "a;1,234"], "Write 1.234 or 1234"),
        (["sample,rate,label", "a,0,5,"], "If 0,5 has a decimal comma"),
        (["sample,label", "a,x,y"], "more cells than the header"),
        (["sample,count", "a,1.000"], "not a whole number"),
        (["sample,count", "a,3000000000"], "too large"),
        (["sample,mode", "a,wes"], "not one of its choices"),
        (["sample,folder", "a,x"], "is not a folder"),
        (["sample,note", 'a,"left open', "b,c"], "row 2: the row cannot be read"),
        (["sample,reads", "a,x", "a,x"], "this row repeats row 2"),
        (["sample,reads,mates", "a,x,", "a,y,x"], "would be paired wrongly"),
    ],
)
def test_a_bad_sheet_is_refused(cli, rows, message):
    write("x", ""), write("y", "")
    assert cli(*sheet(*rows), document(echo())).refused(message)


def test_a_required_input_needs_a_column_or_the_job_file(cli):
    result = cli(*sheet("sample", "a", "b"), document(echo({"depth": "int"})))
    assert result.refused("1 problem", "column depth: this input is required")


def test_a_mistake_in_the_job_file_is_one_error(cli):
    argv = (document(echo()), write("job.json", {"count": "many"}))
    assert cli(*sheet("sample", "a", "b"), *argv).refused("count")


def test_other_columns_get_one_warning(cli):
    result = cli(*sheet("sample,sample_type,tissue", "a,x,y", "b,x,y"), document(echo()))
    assert list(result.json) == ["a", "b"] and result.warnings == 1
    assert "sample_type, tissue" in result.err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\x03\x04...", "CSV UTF-8"),
        (b"sample\n" + b"a\n" * 100_001, "more than 100,000 rows"),
        (b"x" * 50_000_001, "larger than 50 MB"),
    ],
    ids=["workbook", "rows", "bytes"],
)
def test_what_is_no_usable_sheet(cli, data, message):
    Path("s.xlsx").write_bytes(data)
    assert cli("--samples", "s.xlsx", document(echo())).refused(message)


def test_names_and_cells_stay_text(cli):
    name = "<img src=x> $(touch y) `id` \x1b[31m'"
    result = cli(*sheet("sample,label", f"{name},$(inputs.count)"), document(echo()))
    assert result.json[name]["seen"]["label"] == "$(inputs.count)" and Path("out", name).is_dir()
    assert "\x1b[31m'" not in result.err and "<img" not in Path("out/_run/report.html").read_text()


def test_plan_checks_the_sheet_and_writes_nothing(cli):
    path = document(echo())
    assert cli("plan", *sheet("sample,count", "a,x"), path).refused("row 2, column count")
    planned = cli("plan", "--json", *sheet("sample,count", "a,1", "b,2"), path).json
    assert planned["samples"] == ["a", "b"] and planned["steps"][0]["step"] == "main.cwl"
    assert not Path("out").exists()


def test_a_secret_in_a_cell_is_in_no_log_record_or_page(cli):
    hints = {"cwltool:Secrets": {"secrets": ["token"]}}
    staged = {"listing": [{"entryname": "t", "entry": "$(inputs.token)"}]}
    script = "head -c 4 t >&2; sleep 0.1; tail -c +5 t >&2; echo . >&2"
    process = tool(script, {"InitialWorkDirRequirement": staged}, hints, inputs={"token": "string"})
    result = cli(*sheet("sample,token", "a,hunter2222"), document(process))
    assert result.code == 0 and "(secret)." in Path("out/_run/logs/a/main.cwl.log").read_text()
    kept = [p for top in ("out", "home-state") for p in Path(top).rglob("*") if p.is_file()]
    assert not [path for path in kept if b"hunter2222" in path.read_bytes()]
    assert "hunter2222" not in result.err + json.dumps(result.json)
