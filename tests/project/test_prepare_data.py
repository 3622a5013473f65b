"""tools/prepare_data.py, on small files in its sources' layouts."""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
from support.problems import write_problems
from support.tiny import read_jsonl, write_jsonl

from megatron_easyppo.tasks.code.local_judge import LocalJudge


def prepare(*words, status=0):
    command = [sys.executable, Path(__file__).parents[2] / "tools/prepare_data.py", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def test_dapos_repeats_go_and_nothing_is_overwritten(tmp_path):
    rows = [
        {
            "prompt": [{"role": "user", "content": text}],
            "reward_model": {"ground_truth": "2"},
            "extra_info": {"index": n},
        }
        for n, text in enumerate(["1+1?", "4/2?", "1+1?"])
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows * 100), source := tmp_path / "dapo.parquet")
    prepare("aime", tmp_path / "out", "--train", source, "--eval", source)
    other = write_jsonl(tmp_path / "other.jsonl", rows[:1])
    assert "exists, with other rows" in prepare("aime", tmp_path / "out", "--train", other, status=2)
    assert read_jsonl(tmp_path / "out/train.jsonl") == rows


def test_search_r1s_published_prompts_are_kept_and_its_test_file_is_split(tmp_path):
    def publish(split, sources):
        prompts = [[{"role": "user", "content": f"Use <search>. {split} {n}?\n"}] for n in range(len(sources))]
        rows = [
            {"data_source": s, "prompt": p, "answer": {"target": ["a"]}} for s, p in zip(sources, prompts, strict=True)
        ]
        published = [
            {"question": "bare", "golden_answers": ["other"], "reward_model": {"ground_truth": row["answer"]}}
            | {"data_source": row["data_source"], "prompt": row["prompt"]}
            for row in rows
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(published), tmp_path / f"{split}.parquet")
        return rows

    train, test = publish("train", ["nq", "hotpotqa"]), publish("test", ["nq", "musique", "nq"])
    prepare("search_r1", tmp_path / "out", "--published", tmp_path)
    assert read_jsonl(tmp_path / "out/train.jsonl") == train
    assert {path.stem: read_jsonl(path) for path in tmp_path.glob("out/eval/*")} == {
        "nq": test[::2],
        "musique": [test[1]],
    }
    publish("test", ["nq", "riddles"])
    assert "has rows from 'riddles'" in prepare("search_r1", tmp_path / "other", "--published", tmp_path, status=2)


def test_flashrags_questions(tmp_path):
    splits = "nq/train nq/test hotpotqa/train hotpotqa/dev triviaqa/test popqa/test 2wikimultihopqa/dev musique/dev"
    for name in [*splits.split(), "bamboogle/test"]:
        write_jsonl(tmp_path / f"{name}.jsonl", [{"question": f"{name} ", "golden_answers": ["a", "b"]}])
    prepare("search_r1", tmp_path / "out", "--source", tmp_path)
    expected = [{"data_source": name, "prompt": f"{name}/train?", "answer": ["a", "b"]} for name in ("nq", "hotpotqa")]
    assert read_jsonl(tmp_path / "out/train.jsonl") == expected and len(list(tmp_path.glob("out/eval/*"))) == 7


def test_problem_folders(tmp_path):
    problems = write_problems(tmp_path / "clone/problems")
    (problems / "guess/testdata/2.in").unlink()
    (problems / "double/chk.cc").write_text('#include "testlib.h"')
    (tmp_path / "clone/judge/include").mkdir(parents=True)
    (tmp_path / "clone/judge/include/testlib.h").touch()
    assert "left out" in prepare("frontiercs", tmp_path / "out", "--eval", *problems.iterdir())
    (row,) = read_jsonl(tmp_path / "out/eval.jsonl")
    assert (row["prompt"], row["answer"]) == ("Print at most twice the input.", "double")
    LocalJudge(tmp_path / "out/problems", None).require(row["answer"])
