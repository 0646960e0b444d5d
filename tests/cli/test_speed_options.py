import json


def test_benchmark_gives_a_row_for_each_case(cli, bundle, data):
    options = ["--model", bundle.folder, "--seconds", 0, "--backend", "cpu"]
    finished = cli("benchmark", *options, "--method", "both", "--method", "single", "--format", "jsonl")
    rows = [json.loads(line) for line in finished.out.splitlines()]
    assert [(row["method"], row["adaptive"]) for row in rows] == [
        ("both", True),
        *[("both", False)] * 2,
        ("single", False),
    ]
    assert [row["samples"] for row in rows[1:]] == [16, 100, 1]
    for row in rows:
        assert (row["backend"], row["precision"], row["runs"]) == ("cpu", "fp32", 5)
        assert 0 < row["p50_ms"] <= row["p95_ms"]
        assert row["images_per_second"] > 0
    header, row = cli("benchmark", data / "nv", *options, "--method", "tta", "--T", 3).out.splitlines()
    assert ("p95 ms" in header, row.split()[:5]) == (True, ["tiny-both", "fp32", "cpu", "tta", "3"])


def test_benchmark_refuses_what_the_bundle_does_not_serve(cli, bundle):
    finished = cli("benchmark", "--model", bundle.folder, "--method", "bsm")
    assert (finished.status, "does not serve method bsm" in finished.err) == (2, True)


def test_a_budget_chooses_t_and_the_result_says_which(cli, bundle, data):
    command = ["infer", data / "nv" / "nv_0.png", "--model", bundle.folder, "--format", "jsonl", "--budget-ms"]
    assert [json.loads(cli(*command, ms).out)["samples"] for ms in (60_000, 0.0001)] == [8, 1]
    assert cli(*command, 50, "--T", 4).status == 2
