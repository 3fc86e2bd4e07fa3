"""Makes the README's table: one answer from a model that does not fit, in each way there is."""

import shutil
from collections.abc import Iterator

import psutil

from benchmarks import checkpoints, commands, peers, report, speed
from benchmarks.architectures import ArchitectureCases
from benchmarks.commands import ON_CPU, Flags
from benchmarks.measure import WORDS, Run
from benchmarks.mixtures import MixtureCases
from benchmarks.quantized import QuantizedCases
from benchmarks.report import Comparison, Measurement
from benchmarks.speed import STREAMED

_PROMPTS = (
    "Explain how vaccines train the immune system.",
    "Write a Python class for a bank account, with deposits and withdrawals.",
    "Write a short story about a robot who learns to paint.",
    "Plan a three-day trip to Lisbon on a small budget.",
    "A train covers 180 km in 2.5 hours, and then 120 km in 1.5 hours. "
    "Work out its average speed step by step.",
    "Write an email that asks my landlord to repair a leaking tap.",
    "Why did the Roman Empire fall?",
    "Give me a recipe for lentil soup.",
)
_LLAMA_2_13B_BLOCK_BYTES = 634e6


class HeadlineCases(QuantizedCases, ArchitectureCases, MixtureCases):
    """The best-known cases of the other scripts, with a draft model and a model larger than RAM."""

    names = (
        "cold",
        "draft",
        "noise",
        "int4",
        "gguf",
        "experts",
        "hybrid",
        "latent",
        *MixtureCases.names,
        "large",
    )
    quant_types = ("Q4_K_M",)

    def draft(self) -> Iterator[Comparison]:
        """Answer chats greedily with a draft model. Accelerate runs half way through them."""
        flags = ["--draft", checkpoints.download(checkpoints.SMALLEST_MODEL)]
        half = len(_PROMPTS) // 2
        runs = [self._chat(prompt, flags, new_tokens=96) for prompt in _PROMPTS[:half]]
        theirs = self._run_accelerate(cold=[self.folder, peers.SCRATCH])
        runs += [self._chat(prompt, flags, new_tokens=96) for prompt in _PROMPTS[half:]]

        for run in runs:
            num_tokens = len(run.output["token_ids"])
            num_steps = run.output["passes"]
            report.log(f"{num_tokens} tokens in {num_steps} steps, {run.decode_rate:.2f} tokens/s")
        decoded_tokens = sum(len(run.output["token_ids"]) - 1 for run in runs)
        decode_seconds = sum(run.output["decode_seconds"] for run in runs)
        peak_bytes = max(run.peak_bytes for run in runs)
        yield Comparison(
            case="8 chats with a draft, at 1 GiB, cold",
            peer="Accelerate",
            ours=Measurement(decoded_tokens / decode_seconds, peak_bytes),
            theirs=Measurement.of_decode(theirs),
            target_ratio=3.5,
        )

    def noise(self) -> Iterator[Comparison]:
        """Measure what a draft model costs at a temperature that makes tokens all but random."""
        draft_model = checkpoints.download(checkpoints.SMALLEST_MODEL)
        sampling = ["--temperature", 50, "--top-k", 0, "--seed", 0, "--ignore-eos"]
        plain = self._chat(_PROMPTS[0], [*commands.NO_DRAFT, *sampling], new_tokens=48)
        drafted = self._chat(_PROMPTS[0], ["--draft", draft_model, *sampling], new_tokens=48)
        yield Comparison(
            case="text that the draft cannot guess",
            peer="outsize with no guesses",
            ours=Measurement.of_decode(drafted),
            theirs=Measurement.of_decode(plain),
            target_ratio=0.9,
        )

    def large(self) -> Iterator[Comparison]:
        """Decode from a file larger than RAM. llama.cpp maps it, with all of RAM as its cache."""
        peers.clear_scratch()
        folder = peers.SCRATCH / "large"
        folder.mkdir(parents=True)
        ram_bytes = psutil.virtual_memory().total
        if shutil.disk_usage(folder).free < 1.5 * ram_bytes:
            raise SystemExit("The disk has no room for a model that is larger than RAM.")
        num_layers = round(1.1 * ram_bytes / _LLAMA_2_13B_BLOCK_BYTES)
        config = checkpoints.LLAMA_2_13B | {"num_hidden_layers": num_layers}
        gguf = folder / "model.gguf"
        checkpoints.write_random_gguf(gguf, config)
        checkpoints.write_word_tokenizer(folder, WORDS)

        ours = commands.generate(gguf, [*ON_CPU, "--ram", "60%"], prompt_tokens=8, new_tokens=7)
        llama_cpp = peers.LlamaCpp(peers.build_llama_cpp() / "llama-bench", gguf)
        test = ["-p", 0, "-n", 4, "-lm", "mmap"]
        theirs = peers.llama_bench(llama_cpp, test, num_threads=self.num_threads)
        yield Comparison(
            case=f"decode, random weights of {gguf.stat().st_size / ram_bytes:.1f}x RAM",
            peer="llama.cpp",
            ours=Measurement.of_decode(ours),
            theirs=Measurement(theirs.output["avg_ts"], theirs.peak_bytes),
            target_ratio=1,
        )

    def _chat(self, prompt: str, flags: Flags, *, new_tokens: int) -> Run:
        """Answer a real prompt in 1 GiB, from the disk."""
        flags = ["--max-new-tokens", new_tokens, *STREAMED, *flags]
        run = commands.outsize("run", self.folder, prompt, *flags, cold=[self.folder])
        return commands.require_kept_to_plan(run)


if __name__ == "__main__":
    speed.main(HeadlineCases, __doc__, default_rounds=1)
