import csv
import hashlib
import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import ovspec
import support
from ovspec.bench.benchmark import BenchPrompt, Run, Workload, run_benchmark
from ovspec.bench.cases import OvspecCase, Timing
from ovspec.bench.genai import eagle3_chains, open_pipeline, write_peer_head
from ovspec.bench.summary import recommend, summarise
from ovspec.bundles.bundle import Bundle


def test_an_llm_bench_command_line(zoo, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    lines = [{"prompt": f"Hello number {i}", "category": "[red]kind"} for i in range(3)]
    prompts.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-16")
    target = ovspec.convert(zoo.target("llama", "fp32"), tmp_path / "=sum(1)") / "target"
    (target.parent / "ovspec.json").unlink()
    done = support.run_command(
        *("bench", "-m", target.rename(tmp_path / "=x"), "-d", "CPU", "-lc", '{"INFERENCE_PRECISION_HINT": "f32"}'),
        *("-pf", prompts, "-pi", 0, 2, "-n", 2, "-ic", 9, "-bs", 2, "-s", 1),
        *("-r", tmp_path / "r.csv", "-rj", tmp_path / "r.json", "-od", tmp_path / "texts"),
        *("--draft_model", support.write_head(tmp_path / "head"), "--draft_device", "CPU", "--num_assistant_tokens", 2),
    )
    assert done.returncode == 0, done.stderr
    assert "without their chat template" in done.stdout and "[red]kind" in done.stdout

    report = json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))
    results = report["perfdata"]["results"]
    assert [(r["iteration"], r["prompt_idx"]) for r in results] == [(i, p) for i in range(3) for p in (0, 2)]
    last = results[-1]
    assert (last["output_size"], last["infer_count"], report["metadata"]["batch_size"]) == (18, 9, 2)
    assert last["latency"] == pytest.approx(1000 * last["generation_time"] / 9)
    assert last["second_token_throughput"] == pytest.approx(2000 / last["second_avg_latency"])
    assert last["first_infer_latency"] < last["first_latency"] < 1000 * last["generation_time"]
    assert report["perfdata"]["results_averaged"]["latency"] == pytest.approx(
        sum(r["latency"] for r in results[2:]) / 4
    )
    text = (tmp_path / "texts" / "_x_p2_bs2_1_iter2_output.txt").read_bytes()
    assert last["result_md5"] == [hashlib.md5(text).hexdigest()] * 2

    with (tmp_path / "r.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:5] == ["iteration", "model", "framework", "device", "pretrain_time(s)"] and len(rows[0]) == 34
    assert [row["iteration"] for row in rows[:13]] == [*"001122", *["avg", "mini", "median"] * 2, ""]
    assert float(rows[5]["1st_latency(ms)"]) == pytest.approx(last["first_latency"], abs=1e-4)
    assert rows[0]["model"] == "'=x"


@pytest.mark.parametrize("flag", ["-mc", "--num_beams", "--cb_config", "-f"])
def test_its_other_flags_are_refused_by_name(flag):
    done = support.run_command("bench", flag, "1")
    assert done.returncode == 2 and f"does not take {flag}." in done.stderr


def test_sweeps_end_in_a_recommendation(tiny, tmp_path):
    arguments = ["--draft-tokens", "0,2,auto", "--concurrency", "1,4", "-ic", 6, "--plot", tmp_path / "p.png"]
    done = support.run_command("bench", "-m", tiny, "-pi", 0, 1, *arguments)
    assert done.returncode == 0, done.stderr
    assert "Recommended for 1 at once" in done.stdout and "Recommended for 4 at once" in done.stdout
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_peer_runs_the_same_head(starter):
    pytest.importorskip("openvino_genai")
    done = support.run_command("bench", "-m", starter, "-p", "Count to ten.", "-ic", 8, "--against", "genai")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert all(
        f"genai {mode}" in done.stdout
        for mode in ("plain (defaults)", "lookup", "eagle3 (defaults)", "eagle3 (right taps")
    )


@pytest.mark.parametrize("right_taps", [False, True])
def test_the_peer_accepts_drafts_from_the_head_that_it_is_given(starter, tmp_path, right_taps):
    """A head that the peer misreads gives the right text slowly, which would flatter ovspec."""
    pytest.importorskip("openvino_genai")
    bundle = Bundle.open(starter)
    pipeline = open_pipeline(bundle.target, "CPU", write_peer_head(bundle, tmp_path, right_taps=right_taps))
    result = pipeline.generate(["Write a Python function that adds two numbers."], max_new_tokens=40)
    assert result.extended_perf_metrics.get_num_accepted_tokens() > 20


@pytest.mark.skipif(sys.platform == "win32", reason="a child process cannot be sent Ctrl-C alone")
def test_an_interrupted_run_keeps_its_rows(tiny, tmp_path):
    arguments = support.command("bench", "-m", tiny, "-p", "Hi", "-n", 100000, "-ic", 20, "-rj", tmp_path / "r.json")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, encoding="utf-8") as process:
        while not (tmp_path / "r.json").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Recommended" in process.communicate()[0] and process.returncode == 130
    assert json.loads((tmp_path / "r.json").read_text(encoding="utf-8"))["perfdata"]["results"]


def test_no_run_profits_from_another_and_a_difference_is_located(zoo):
    plain, other = zoo.engine("llama", "paged", drafter="none"), zoo.engine("qwen2", "paged", drafter="none")
    workload = Workload([[BenchPrompt(0, list(range(10, 110)), None, 0)] * 8], 4, True, True)
    for same, different in run_benchmark(
        [OvspecCase("plain", plain._core), OvspecCase("other", other._core)], workload, 1, 0, plain.tokenizer
    ):
        assert {stats.cached_prompt_tokens for stats in same.timing.stats} == {0} and same.difference is None
        assert different.difference.position == 0 and different.difference.logit_gap > 0


def test_a_slower_setting_is_a_loss_and_is_not_recommended():
    def run(label, iteration, seconds):
        timing = Timing([[1, 2, 3]], [[5, 5.1, 5 + seconds]], 5 + seconds, [ovspec.Stats(2, 0, 0, 1, 0, 0, 0, (), ())])
        return Run(label, iteration, 0, [BenchPrompt(0, [1], "qa", 0)], timing, [""], 0, None, "", "")

    warm_up = [run("plain", 0, 50), run("3 drafts", 0, 1)]
    summaries = summarise(
        warm_up + [run(label, i, i * s) for i in (1, 2, 3) for label, s in (("plain", 1), ("3 drafts", 2))]
    )
    assert [(s.speed_up, s.verdict) for s in summaries] == [(1, "even"), (0.5, "loss")]
    assert summaries[1].speed_up_by_category == {"qa": 0.5} and recommend(summaries)[1].setting == "plain"


def paired_runs(seconds):
    def run(label, batch, took):
        timing = Timing([[1, 2]], [[0, took]], took, [ovspec.Stats(1, 0, 0, 1, 0, 0, 0, (), ())])
        return Run(label, 0, batch, [BenchPrompt(0, [1], None, 0)], timing, [""], 0, None, "", "")

    return [
        run(*entry)
        for batch, pair in enumerate(seconds)
        for entry in [("plain", batch, pair[0]), ("auto", batch, pair[1])]
    ]


@pytest.mark.parametrize("seconds", [[(1.1, 1)], [(2, 1)], [(1.3, 1), (1.01, 1), (1.1, 1)]])
def test_a_gain_that_the_runs_do_not_show_is_not_recommended(seconds):
    summaries = summarise(paired_runs(seconds))
    assert summaries[1].verdict == "unsure" and recommend(summaries) == {1: None}


def test_with_three_pairs_the_range_still_holds_the_truth_95_times_in_100():
    trials = np.exp(np.random.default_rng(0).normal(0, 0.1, (400, 3, 2)))
    ranges = [summarise(paired_runs(seconds))[1].speed_up_interval for seconds in trials]
    assert 0.92 < np.mean([low < 1 < high for low, high in ranges]) < 0.98


def test_the_peers_chains_are_chains_on_the_npu():
    assert all(
        c["branching_factor"] == 1 and c["tree_depth"] == c["num_assistant_tokens"] for c in eagle3_chains("NPU")
    )


def test_a_draft_model_reads_each_copy_of_a_prompt_anew(zoo, tmp_path, monkeypatch):
    target = zoo.target("llama", "fp32")
    engine = ovspec.Engine(ovspec.convert(target, tmp_path / "b", draft_model=target), draft_tokens=1, max_batch_size=1)
    runner, read = engine._core.speculator.drafters[-1].runner, []
    run = runner.forward
    monkeypatch.setattr(
        runner, "forward", lambda inputs, *rows: read.append(len(inputs[0].tokens)) or run(inputs, *rows)
    )
    OvspecCase("auto", engine._core).run([list(range(10, 110))] * 3, 4, True)
    assert sum(read) > 300
