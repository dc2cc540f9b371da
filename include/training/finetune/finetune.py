"""
Fine-tunes a causal language model with Hugging Face's Trainer. Start it with `torchrun`, on any number of nodes.

The Hub's clients read HF_TOKEN from the environment. Gated and private repositories need it; the defaults do not.
The default model is Hugging Face's SmolLM2 (Apache 2.0). The default data is WikiText-2 (CC BY-SA), which S. Merity,
C. Xiong, J. Bradbury and R. Socher drew from articles by Wikipedia's authors.
"""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from datasets import Dataset, load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

HELD_OUT_SHARE = 0.02
MOST_HELD_OUT_BLOCKS = 1000
LAST_FILE_OF_A_CHECKPOINT = "trainer_state.json"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M", help="a name on the Hub, or a folder")
    data = parser.add_mutually_exclusive_group()
    data.add_argument("--dataset", default="Salesforce/wikitext:wikitext-2-raw-v1", help="NAME[:CONFIG] on the Hub")
    data.add_argument("--text-file", type=Path, help="train on this UTF-8 file instead")
    add("--split", default="train", help="the data set's split, or a slice such as train[:10%%]")
    add("--text-column", default="text", help="the data set's column to train on")
    add("--lr", type=float, default=5e-5, help="the peak learning rate")
    add("--epochs", type=float, default=1, help="passes over the data")
    add("--max-steps", type=int, default=-1, help="if positive, replaces --epochs")
    add("--batch-size", type=int, default=8, help="blocks a step, for each process")
    add("--block-size", type=int, default=512, help="tokens a block")
    add("--save-steps", type=int, default=200, help="steps between checkpoints")
    options = parser.parse_args()
    if options.text_file and not options.text_file.is_file():
        parser.error(f"{options.text_file} is not a file")
    return options


def load_texts(options: argparse.Namespace) -> Dataset:
    if options.text_file:
        return Dataset.from_dict({options.text_column: [options.text_file.read_text(encoding="utf-8")]})
    name, _, config = options.dataset.partition(":")
    texts = load_dataset(name, config or None, split=options.split)
    if options.text_column not in texts.column_names:
        raise SystemExit(f"{name} has no column {options.text_column!r}. Give --text-column from {texts.column_names}.")
    return texts


def pack_into_blocks(texts: Dataset, column: str, tokenizer: PreTrainedTokenizerBase, size: int) -> Dataset:
    """Joins the texts and cuts them into blocks of one length, so that nothing is padded."""

    def pack(rows: list[str | None]) -> dict[str, list[list[int]]]:
        tokens: list[int] = []
        for row in filter(None, rows):
            tokens += [*tokenizer.encode(row, verbose=False), tokenizer.eos_token_id]
        blocks = [tokens[start : start + size] for start in range(0, len(tokens) - size + 1, size)]
        return {"input_ids": blocks, "labels": blocks}

    return texts.map(pack, input_columns=column, batched=True, remove_columns=texts.column_names)


def hold_out(blocks: Dataset) -> tuple[Dataset, Dataset]:
    if len(blocks) < 2:
        raise SystemExit("The data is shorter than two blocks. Give more text, or a smaller --block-size.")
    border = len(blocks) - min(math.ceil(len(blocks) * HELD_OUT_SHARE), MOST_HELD_OUT_BLOCKS)
    return blocks.select(range(border)), blocks.select(range(border, len(blocks)))


def newest_checkpoint(folder: Path) -> str | None:
    """Ranks that resumed from different steps would hang, or train different models. So they compare first."""
    whole = [marker.parent.name for marker in folder.glob(f"checkpoint-*/{LAST_FILE_OF_A_CHECKPOINT}")]
    newest = max(whole, key=lambda name: int(name.removeprefix("checkpoint-")), default=None)
    if dist.is_initialized():
        of_each_rank: list[str | None] = [None] * dist.get_world_size()
        dist.all_gather_object(of_each_rank, newest)
        if len(set(of_each_rank)) > 1:
            raise SystemExit(f"The ranks have different checkpoints in {folder}: {of_each_rank}")
    return str(folder / newest) if newest else None


class StopWhenNotFinite(TrainerCallback):  # type: ignore[misc]
    """The logged figures are the same on every rank, so all stop together."""

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # The Trainer logs before it saves, so a step that diverged leaves no checkpoint.
        control.should_log |= control.should_save

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, logs: dict[str, float], **_: Any
    ) -> None:
        for name in ("loss", "grad_norm", "train_loss", "eval_loss"):
            if not math.isfinite(logs.get(name, 0)):
                raise SystemExit(f"{name} is {logs[name]} at step {state.global_step}. Try a lower --lr.")


def training_arguments(options: argparse.Namespace, checkpoints: Path) -> TrainingArguments:
    on_gpu = torch.cuda.is_available()
    return TrainingArguments(
        output_dir=str(checkpoints),
        learning_rate=options.lr,
        num_train_epochs=options.epochs,
        max_steps=options.max_steps,
        warmup_steps=0.03,  # below 1, a share of all steps
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(including_emulation=False),
        ddp_find_unused_parameters=False,
        save_steps=options.save_steps,
        save_total_limit=2,
        # Rank 0 writes the checkpoint. The others add only their random state, each under a name of its own.
        save_on_each_node=False,
        logging_steps=10,
        logging_nan_inf_filter=False,  # else a NaN is logged as the mean of the losses before it
        prediction_loss_only=True,
        disable_tqdm=True,
        report_to="none",
    )


def main() -> None:
    options = parse_options()
    output = Path(os.environ.get("MAYFLY_OUTPUT_DIR", "output"))
    checkpoints = Path(os.environ.get("MAYFLY_CHECKPOINT_DIR", "checkpoints"))
    arguments = training_arguments(options, checkpoints)
    set_seed(arguments.seed)

    # One process on each node fills that node's caches, and the others read them.
    with arguments.main_process_first(local=True):
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        blocks = pack_into_blocks(load_texts(options), options.text_column, tokenizer, options.block_size)
        # Weights stay in float32 under bf16 too: small updates would be rounded away.
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    train, held_out = hold_out(blocks)
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        data_collator=default_data_collator,
        callbacks=[StopWhenNotFinite()],
    )

    checkpoint = newest_checkpoint(checkpoints)
    rank = f"rank {arguments.process_index} of {arguments.world_size} ({arguments.device}, bf16: {arguments.bf16})"
    print(f"{rank}: {len(train)} blocks, starting from {checkpoint or options.model}", flush=True)
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.evaluate()
    trainer.save_state()  # the last checkpoint's trainer_state.json lacks that evaluation

    if trainer.is_world_process_zero():
        model.save_pretrained(output / "model")
        tokenizer.save_pretrained(output / "model")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
