"""Trains a tiny GPT-2 with Hugging Face's Trainer, from the last checkpoint in --output_dir if there is one.

With GATE set, each rank stands still after step 6 until that file exists.
"""

import os
import time

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint


class Gate(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        print(f"rank {args.process_index} has done step {state.global_step}", flush=True)
        while state.global_step == 6 and "GATE" in os.environ and not os.path.exists(os.environ["GATE"]):
            time.sleep(0.05)


(arguments,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses()
transformers.set_seed(0)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (64, 8))]
# Its dropout makes the weights depend on the random state that each rank saves for itself.
config = transformers.GPT2Config(
    vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, resid_pdrop=0.5, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config)
trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Gate()])
checkpoint = get_last_checkpoint(arguments.output_dir) if os.path.isdir(arguments.output_dir) else None
trainer.train(resume_from_checkpoint=checkpoint)
trainer.save_model()
