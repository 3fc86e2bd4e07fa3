"""The README's table, in one round: one answer from a model that does not fit, in each way that there is."""

import shutil
import sys
from collections.abc import Iterator

import psutil

from benchmarks import checkpoints, measure, peers, quantized, speed
from benchmarks.measure import Run
from benchmarks.quantized import SCRATCH
from benchmarks.speed import BUDGET, Row, Side, decode

_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPTS = (
    "Explain how vaccines train the immune system.",
    "Write a Python class for a bank account, with deposits and withdrawals.",
    "Write a short story about a robot who learns to paint.",
    "Plan a three-day trip to Lisbon on a small budget.",
    "A train covers 180 km in 2.5 hours, and then 120 km in 1.5 hours. Work out its average speed step by step.",
    "Write an email that asks my landlord to repair a leaking tap.",
    "Why did the Roman Empire fall?",
    "Give me a recipe for lentil soup.",
)
_BLOCK_BYTES = 634e6  # of Llama-2-13B


class Cases(quantized.Cases):
    names = "cold", "draft", "noise", "int4", "gguf", "experts", "large"
    kinds = ("Q4_K_M",)

    def _answer(self, prompt: str, new_tokens: int, draft: object, *flags: object) -> Run:
        command = (
            sys.executable,
            "-m",
            "outsize",
            "run",
            self.folder,
            prompt,
            "--max-new-tokens",
            new_tokens,
            "--json",
        )
        result = measure.run(
            [*command, *BUDGET, "--device", "cpu", "--draft", draft, *flags], cold=[self.folder]
        )
        if result.peak_bytes > result.output["planned_peak"]["ram"]:
            raise SystemExit(f"outsize passed its plan: {result}")
        return result

    def draft(self) -> Iterator[Row]:
        """Greedy. The rate is of all the answers together, with Accelerate's taken half way through them."""
        draft, half = measure.model_folder(_DRAFT), len(_PROMPTS) // 2
        runs = [self._answer(prompt, 96, draft) for prompt in _PROMPTS[:half]]
        theirs = decode(self._accelerate(cold=[self.folder, SCRATCH]))
        runs += [self._answer(prompt, 96, draft) for prompt in _PROMPTS[half:]]
        for run in runs:
            count, passes = len(run.output["token_ids"]), run.output["passes"]
            print(
                f"{count} tokens in {passes} passes, {measure.decode_rate(run):.2f} tokens/s",
                file=sys.stderr,
            )
        rate = sum(len(run.output["token_ids"]) - 1 for run in runs) / sum(
            run.output["decode_seconds"] for run in runs
        )
        ours = Side(rate, max(run.peak_bytes for run in runs))
        yield Row(
            "8 chats with a draft, at 1 GiB, cold", "Accelerate", "tokens/s", 3.5, ours, theirs
        )

    def noise(self) -> Iterator[Row]:
        """At this temperature, tokens are all but random."""
        flags = "--temperature", 50, "--top-k", 0, "--seed", 0, "--ignore-eos"
        plain, drafted = (
            decode(self._answer(_PROMPTS[0], 48, d, *flags))
            for d in ("none", measure.model_folder(_DRAFT))
        )
        yield Row(
            "text that the draft cannot guess",
            "outsize with no guesses",
            "tokens/s",
            0.9,
            drafted,
            plain,
        )

    def large(self) -> Iterator[Row]:
        """Both read one file. llama.cpp maps it, and has all of RAM as its page cache."""
        shutil.rmtree(SCRATCH, ignore_errors=True)
        (folder := SCRATCH / "large").mkdir(parents=True)
        ram_bytes, path = psutil.virtual_memory().total, folder / "model.gguf"
        layers = round(1.1 * ram_bytes / _BLOCK_BYTES)
        if shutil.disk_usage(folder).free < 1.5 * ram_bytes:
            raise SystemExit("The disk has no room for a model that is larger than RAM.")
        checkpoints.write_random_gguf(path, checkpoints.LLAMA_2_13B | {"num_hidden_layers": layers})
        checkpoints.write_word_tokenizer(folder, measure.WORDS)
        ours = measure.outsize(path, 8, 7, "--device", "cpu", "--ram", "60%")
        tools = peers.build_llama_cpp() / "llama-bench", path
        theirs = peers.llama_bench(tools, self.machine["threads"], "-p", 0, "-n", 4, "-lm", "mmap")
        case = f"decode, random weights of {path.stat().st_size / ram_bytes:.1f}x RAM"
        yield Row(
            case,
            "llama.cpp",
            "tokens/s",
            1,
            decode(ours),
            Side(theirs.output["avg_ts"], theirs.peak_bytes),
        )


if __name__ == "__main__":
    speed.main(Cases, rounds=1)
