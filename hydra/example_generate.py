"""A language model answers from a long text while reading 512 of its tokens. Needs a build, and `transformers`."""

import sys
from pathlib import Path

import torch
from kernels import get_local_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

kernel = get_local_kernel(Path(__file__).parent, backend="cuda" if torch.version.cuda else "cpu")
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)

prose = Path(__file__).with_name("LICENSE").read_text()
text = f"{prose[:2000]}\nThe pass key is 73914. Remember it.\n{prose[2000:8000]}\nWhat is the pass key?"
chat = [{"role": "user", "content": text}, {"role": "assistant", "content": "The pass key is"}]
inputs = tokenizer.apply_chat_template(chat, continue_final_message=True, return_tensors="pt").to(device)

cache = kernel.transformers_cache(model, budget=512, max_tokens=4096, offload=True)
tokens = model.generate(**inputs, cache=cache, max_new_tokens=7, do_sample=False)
prompt = inputs["input_ids"].shape[1]
print(f"After {prompt} tokens, the pass key is{tokenizer.decode(tokens[0, prompt:])}")
