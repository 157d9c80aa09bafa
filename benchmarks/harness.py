"""lm-evaluation-harness with `regraft` against `hf`, on two local tasks: `python -m benchmarks.harness`."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import datasets
from lm_eval import simple_evaluate
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

import regraft.integrations.harness  # noqa: F401
from benchmarks.models import CHECKPOINTS, model_path

NAMES = ("Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana")
FRUITS = ("apples", "pears", "plums", "cherries", "figs", "quinces")
PLACES = ("beside the river", "on the northern slope", "behind the old barn", "at the end of the lane")
TASKS = {
    "orchard_choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "orchard_answer": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False},
        "filter_list": [{"name": "trimmed", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
    },
}


def question(draws: random.Random) -> dict:
    """A few facts, of which one is asked back."""
    facts = list(zip(draws.sample(NAMES, 4), draws.sample(FRUITS, 4), draws.sample(PLACES, 4), strict=True))
    told = draws.randint(2, 4)
    label = draws.randrange(told)
    story = " ".join(f"{name} grows {fruit} {place}." for name, fruit, place in facts[:told])
    choices = [f"{fruit} {place}" for _, fruit, place in facts]
    text = f"{story}\nQuestion: What does {facts[label][0]} grow, and where?\nAnswer:"
    return {"text": text, "choices": choices, "label": label, "answer": choices[label]}


def write_tasks(folder: Path, questions: int, shots: int) -> None:
    draws = random.Random(0)
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    for file, count in zip(files.values(), (8, questions), strict=True):
        Path(file).write_text("".join(json.dumps(question(draws)) + "\n" for _ in range(count)))
    for name, fields in TASKS.items():
        metric = "acc" if fields["output_type"] == "multiple_choice" else "exact_match"
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
            "training_split": "train",
            "test_split": "test",
            "num_fewshot": shots,
            "doc_to_text": "text",
            "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | fields))  # JSON is YAML


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="dense", choices=CHECKPOINTS)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--questions", type=int, default=24)
    parser.add_argument("--shots", type=int, default=1, help="drawn anew for each question")
    parser.add_argument("--batch-size", type=int, default=8, help="for hf")
    args = parser.parse_args()

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # it would call home, on the clock
    rows = {task: [task] for task in TASKS}
    times: dict[str, list[float]] = {task: [] for task in TASKS}
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(Path(folder), args.questions, args.shots)
        manager = TaskManager(include_path=folder, include_defaults=False)
        manager.load(list(TASKS))  # so that neither side pays for building the data sets
        for name in ("hf", "regraft"):
            options = {"dtype": args.dtype, "device": "cpu", "batch_size": args.batch_size}
            model = get_model(name)(pretrained=model_path(args.model), **options)
            if name == "hf":
                model.get_model_info = dict  # it would ask the Hub, on the clock
            for task in TASKS:
                if name == "regraft":
                    model.engine.release()  # the two tasks have the same contexts
                started = time.perf_counter()
                results = simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0)["results"]
                times[task].append(time.perf_counter() - started)
                score = next(value for key, value in results[task].items() if key.startswith(("acc,", "exact_match,")))
                rows[task] += [f"{score:.3f}", f"{times[task][-1]:.1f}"]
    print("| Task | hf: score | hf: seconds | regraft: score | regraft: seconds | Speed-up |\n" + "|---" * 6 + "|")
    for task, (theirs, ours) in times.items():
        print(f"| {' | '.join(rows[task])} | {theirs / ours:.1f} |")


if __name__ == "__main__":
    main()
