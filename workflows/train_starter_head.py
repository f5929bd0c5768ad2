"""Rebuild the head in models/starter-head. Run the same command again to resume.

    python workflows/train_starter_head.py OUTPUT

This is `ovspec train` with the same conversations, loss and trainer, but with the target on a CUDA GPU,
which writes millions of tokens in a few minutes. Without one, use
`ovspec train HuggingFaceTB/SmolLM2-135M-Instruct -o OUTPUT --minutes 240`.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from torch_target import Conversation, TorchTarget

from ovspec.text.conversations import Conversations, Script, Writing
from ovspec.text.tokenizer import Tokenizer
from ovspec.training.checkpoint import write_checkpoint
from ovspec.training.objective import Objective
from ovspec.training.trainer import Recipe, Trainer, feature_rms, new_head, training_device
from ovspec.utils.files import read_json, write_json

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAPS = (2, 15, 27)


def write_conversations(target: TorchTarget, tokenizer: Tokenizer, seconds: float, cache: int) -> list[Conversation]:
    """Run many scripts, always serving the kind of writing of which most tokens are waiting."""
    scripts = Conversations(tokenizer, seed=0, max_tokens=1536)
    waiting: dict[int, list[tuple[Script, Writing]]] = {}
    written: list[Conversation] = []

    def wait(script: Script, writing: Writing) -> None:
        size = next(size for size in (192, 384, 768, 1536) if len(writing.prompt) + writing.limit <= size)
        waiting.setdefault(size, []).append((script, writing))

    started = time.monotonic()
    while not written or time.monotonic() - started < seconds:
        while not (full := [size for size, queue in waiting.items() if len(queue) * size >= cache]):
            script = scripts.script()
            wait(script, next(script))
        size = max(full)
        wave, waiting[size] = waiting[size][: cache // size], waiting[size][cache // size :]
        for (script, writing), tokens in zip(wave, target.write([writing for _, writing in wave]), strict=True):
            if writing.is_answer:
                written.append((writing.prompt + tokens, len(writing.prompt), writing.temperature == 0))
            try:
                wait(script, script.send(tokens))
            except StopIteration:
                continue
        print(f"{time.monotonic() - started:4.0f} s: {len(written)} conversations", flush=True)
    # Short openings can lead to the same greedy conversation, which would leak into the held-out set.
    return list({tuple(conversation[0]): conversation for conversation in written}.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--target", type=Path, help="a local copy of the target")
    parser.add_argument("--write-minutes", type=float, default=6.5)
    parser.add_argument("--train-minutes", type=float, default=13)
    parser.add_argument("--cache-tokens", type=int, default=1_600_000, help="23 kB of GPU memory each")
    parser.add_argument("--batch-tokens", type=int, default=12_000)
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles again for every new shape
    folder = args.target or Path(snapshot_download(TARGET, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer, device = Tokenizer(folder), training_device()
    target = TorchTarget(folder, TAPS, tokenizer.eos_ids, device)
    work = args.output / "training"
    work.mkdir(parents=True, exist_ok=True)
    data = work / "conversations.json"
    if not data.is_file():
        written = write_conversations(target, tokenizer, args.write_minutes * 60, args.cache_tokens)
        data.write_text(json.dumps(written), encoding="utf-8")
        torch.cuda.empty_cache()
    conversations: list[Conversation] = json.loads(data.read_text(encoding="utf-8"))
    held_out = [conversation for conversation in conversations[::200] if conversation[2]]
    del conversations[::200]
    facts = {
        "conversations": len(conversations),
        "tokens": sum(len(tokens) for tokens, _, _ in conversations),
        "answer_tokens": sum(len(tokens) - start for tokens, start, _ in conversations),
    }
    print(facts, flush=True)

    embedding, lm_head = target.model.get_input_embeddings().weight.cpu(), target.model.lm_head.weight.cpu()
    answers = (tokens[start:] for tokens, start, _ in conversations)
    start = new_head(read_json(folder / "config.json"), TAPS, lm_head, answers, vocab_size=8192)
    objective = Objective(start, embedding, lm_head, feature_rms(target.epoch(conversations[:128], args.batch_tokens)))
    recipe = Recipe(
        seconds=args.train_minutes * 60,
        learning_rate=2e-3,
        tokens_per_update=args.batch_tokens * 3 // 4,
        steps=4,
        single_step_share=0.1,
        train_lm_head=True,
    )
    trainer = Trainer(objective, recipe, work / "state.pt", device)
    shown = len(trainer.curve)

    def show() -> None:
        nonlocal shown
        for point in trainer.curve[shown:]:
            print(point, flush=True)
        shown = len(trainer.curve)

    epochs = (target.epoch(conversations, args.batch_tokens) for _ in itertools.count())
    trainer.run(itertools.chain.from_iterable(epochs), lambda: target.epoch(held_out, args.batch_tokens), show)
    write_checkpoint(objective.checkpoint(), args.output, {"target": TARGET})
    write_json(work / "curve.json", facts | {"updates": trainer.updates, "curve": trainer.curve})


if __name__ == "__main__":
    main()
