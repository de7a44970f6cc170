"""A step's number is its position, whatever the order in which steps become ready."""

import pytest
from support import REPORT, document, javascript, reported, step, tool, workflow, write

PARALLEL = ("--parallel", "--parallel-max", "8", *REPORT)
SLOW_FIRST = "[ $1 != a ] || sleep 0.5; printf %s $1"


def taking_n(**steps):
    last = {"out": {"type": "Any", "outputSource": f"{list(steps)[-1]}/out"}}
    return workflow(**steps) | {"inputs": {"n": "Any"}, "outputs": last}


def numbers():
    return {name: list(entry["inputs"].values()) for name, entry in reported().items()}


def test_the_steps_of_a_scattered_workflow_share_their_number(cli):
    chain = taking_n(
        align=step(tool(SLOW_FIRST)) | {"in": {"n": "n"}},
        call=step(tool(":"), after="align"),
    )
    assert cli(*PARALLEL, document(workflow(each=step(chain, over="abc")))).code == 0
    assert numbers() == {
        f"{name}{number}": [n]
        for name in ("align", "call")
        for number, n in (("", "a"), ("_2", "b"), ("_3", "c"))
    }


def test_each_depth_adds_a_position(cli):
    inner = taking_n(
        wait=step(tool(SLOW_FIRST)) | {"in": {"n": "n"}}, x=step(tool(":"), [1, 2], "wait")
    )
    assert cli(*PARALLEL, document(workflow(each=step(inner, over="ab")))).code == 0
    found = {name: values for name, values in numbers().items() if name.startswith("x")}
    assert found == {"x_1_1": ["a", 1], "x_1_2": ["a", 2], "x_2_1": ["b", 1], "x_2_2": ["b", 2]}


@pytest.mark.parametrize("method", ["flat_crossproduct", "nested_crossproduct"])
def test_a_cross_product_is_counted_row_by_row(cli, method):
    both = step(tool(":"), over="ab", scatter=["n", "m"], scatterMethod=method)
    both["in"]["m"] = {"default": [1, 2, 3]}
    assert cli(*PARALLEL, document(workflow(x=both))).code == 0
    assert numbers()["x_3"] == ["a", 3] and numbers()["x_5"] == ["b", 2]


@javascript
def test_a_skipped_element_keeps_its_number(cli):
    skipping = step(tool(":"), over="abc", when="$(inputs.n != 'b')")
    assert (
        cli(*REPORT, document(workflow({"InlineJavascriptRequirement": {}}, x=skipping))).code == 0
    )
    assert numbers() == {"x": ["a"], "x_3": ["c"]}


def test_steps_of_one_name_are_told_apart_by_their_paths(cli):
    inner = taking_n(align=step(tool(":")))
    given = {"in": {"n": {"default": 1}}}
    process = workflow(
        tumour=step(inner) | given,
        normal=step(inner) | given,
        x=step(tool(":"), "ab"),
        x_2=step(tool(":")),
    )
    assert cli(*PARALLEL, document(process)).code == 0
    assert numbers() == {
        "tumour/align": [],
        "normal/align": [],
        "x": ["a"],
        "x_2_": ["b"],
        "x_2": [],
    }


def test_a_chained_step_is_traced_back_to_the_workflows_input(cli):
    def over(source):
        return step(tool("[ $1 != bxx ] || exit 1; printf %sx $1"), scatter="n") | {
            "in": {"n": source}
        }

    process = workflow(one=over("names"), two=over("one/out"), three=over("two/out"))
    path = document(process | {"inputs": {"names": "string[]"}})
    result = cli(*REPORT, path, write("job.json", {"names": ["a", "b"]}))
    assert result.code == 1 and "three_2 (n=b, three/n=bxx)" in result.err
    assert reported()["two"]["inputs"] == {"n": "a", "two/n": "ax"}


def test_a_file_is_traced_through_a_merge(cli):
    make = tool("echo $1", outputs={"out": "stdout"})
    merged = {"n": {"source": ["one/out", "two/out"], "linkMerge": "merge_flattened"}}
    process = workflow(
        {"MultipleInputFeatureRequirement": {}},
        one=step(make, over="ab"),
        two=step(make, over="cd"),
        both=step(tool(":"), scatter="n") | {"in": merged},
    )
    assert cli(*REPORT, document(process)).code == 0
    assert reported()["both_3"]["inputs"]["n"] == "c"
