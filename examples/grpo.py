"""GRPO through rollout-router: a small model learns to answer "books: 47" with the number, and nothing else."""

import argparse
import json
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure

from router.client import AsyncSession, Batch, Client, token_logprobs
from router.collector import Collector
from router.options import DEFAULT_MODEL

Prompt = tuple[str, int]
Curve = dict[int, float | None]

WORDS = ["books", "keys", "cars", "coins", "rooms", "lines", "words", "boxes", "points", "cards"]
HELD_OUT = [(word, number) for word in WORDS[:2] for number in range(10, 100) if number % 4 == 3]
TRAINING = [(word, number) for word in WORDS[2:] for number in range(10, 100) if number % 4 != 3]
# The temperature keeps a group's replies apart for longer, and top_k keeps them from being noise.
SAMPLING = {"temperature": 1.5, "top_k": 50, "max_tokens": 3}


async def agent(prompt: Prompt, session: AsyncSession) -> float:
    """The reward is the number's share of a reply that starts with it. Any OpenAI client could make this call."""
    system, question, number = "Copy the number.", f"{prompt[0]}: {prompt[1]}", str(prompt[1])
    answer = await session.chat([{"role": "system", "content": system}, {"role": "user", "content": question}])
    reply = answer["choices"][0]["message"]["content"] or ""
    return len(number) / len(reply) if reply.startswith(number) else 0


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch, version: int) -> float:
    """One step. Returns the largest gap between our logprobs and the router's, on tokens that these weights sampled."""
    tensors = batch.padded()
    log_ratios = token_logprobs(model(**tensors.inputs).logits, tensors) - tensors.logprobs
    loss = -(log_ratios.exp() * tensors.advantages)[tensors.loss_mask].mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return log_ratios[tensors.versions == version].abs().max().item()


def train(client: Client, checkpoints: Path, steps: int, seed: int) -> tuple[Curve, Curve, float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-5, betas=(0.5, 0.999), fused=True)
    first = client.weights().version + 1
    run, rewards, evals, gap = f"grpo-{first}", Curve(), Curve(), 0.0

    def push(step: int) -> None:
        # An engine that restarts loads the current version's folder, so two folders take turns.
        checkpoint = checkpoints / str(step % 2)
        model.save_pretrained(checkpoint)
        client.push_weights(checkpoint, first + step)

    def start_eval(step: int) -> None:
        collector.start_eval(f"{run}-{step}", HELD_OUT, step=step, sampling={"temperature": 0})

    def wait_eval(step: int) -> None:
        metrics = collector.wait_eval(f"{run}-{step}").metrics
        evals[step] = metrics["reward/mean"]
        print(f"eval {step:2}  reward {evals[step]:.3f}  solved {metrics['solve_rate']:.2f}", flush=True)

    push(0)
    plan = {"queue": run, "group_size": 8, "batch_groups": 4, "max_staleness": 0, "shuffle": seed}
    with Collector(client, TRAINING, agent, sampling=SAMPLING, **plan) as collector:
        for step in range(steps):
            if evaluating := step % 4 == 0:
                start_eval(step)
            # Active sampling: groups whose rewards are all equal are dropped and replaced until the batch is full.
            batch = collector.batch(f"{run}-{step}")
            gap = max(gap, learn(model, optimizer, batch, first + step))
            rewards[step], seen = batch.metrics["reward/mean"], batch.metrics["groups/seen"]
            print(f"step {step:2}  reward {rewards[step]:.3f}  groups {seen:2}  gap {gap:.1e}", flush=True)
            if evaluating:
                wait_eval(step)  # Before the push, so that one version answers the whole eval.
            push(step + 1)
            client.acknowledge(f"{run}-{step}")
            if (rewards[step] or 0) > 0.95:
                break  # Nearly every group would now be dropped as solved.
        start_eval(len(rewards))
        wait_eval(len(rewards))
    return rewards, evals, gap


@contextmanager
def own_router(data_dir: Path) -> Iterator[str]:
    serve = ["serve", "--port=0", f"--data-dir={data_dir}", "--log-level=warning"]
    with subprocess.Popen([sys.executable, "-m", "router", *serve], stdout=subprocess.PIPE, text=True) as router:
        try:
            url = router.stdout and re.search(r"http://\S+", router.stdout.readline())
            yield url[0] if url else sys.exit("The router did not start.")
        finally:
            router.kill()
            router.wait()


def plot(rewards: Curve, evals: Curve, path: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Optimizer steps", ylabel="Mean reward", ylim=(-0.03, 1.03))
    axes.plot(list(rewards), np.array([*rewards.values()]), ".-", label="Training, before the filter")
    axes.plot(list(evals), np.array([*evals.values()]), "o-", label="Held out, greedy")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="orders the training prompts (default: 0)")
    parser.add_argument("--steps", type=int, default=8, help="the most optimizer steps (default: 8)")
    parser.add_argument("--url", help="a router whose weights may be replaced (default: start one)")
    parser.add_argument("--plot", type=Path, default=Path("grpo.png"), help="where the plot goes (default: grpo.png)")
    args = parser.parse_args()
    if args.steps < 1 or not args.plot.parent.is_dir():
        parser.error("--steps must be at least 1" if args.steps < 1 else f"there is no folder {args.plot.parent}")
    transformers.logging.disable_progress_bar()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory() as folder,
        nullcontext(args.url) if args.url else own_router(Path(folder, "data")) as url,
        Client(url) as client,
    ):
        rewards, evals, gap = train(client, Path(folder, "checkpoints"), args.steps, args.seed)
    plot(rewards, evals, args.plot)
    print(json.dumps({"eval_before": evals[0], "eval_after": evals[len(rewards)], "max_logprob_gap": gap}))


if __name__ == "__main__":
    main()
