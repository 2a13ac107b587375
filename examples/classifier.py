"""A BERT-like sequence classifier in NF4. `train` saves it; `predict` opens it in a new process."""

import argparse
import json

import torch
from transformers import AutoTokenizer

import nibbletune as nt

LABELS = ["complaint", "praise", "question"]
ROWS = [
    ("It broke on the first day.", 0),
    ("The parcel never arrived.", 0),
    ("Works perfectly, thank you!", 1),
    ("The best kettle I have owned!", 1),
    ("Does it come in blue?", 2),
    ("When will it ship?", 2),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("action", choices=["train", "predict"])
parser.add_argument("model", help="such as google-bert/bert-base-uncased")
parser.add_argument("out", help="the adapter's folder")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

texts, labels = zip(*ROWS, strict=True)
batch = AutoTokenizer.from_pretrained(args.model)(list(texts), padding=True, return_tensors="pt")
if args.action == "train":
    torch.manual_seed(0)
    quant = nt.QuantConfig("nf4", double_quant=True)
    names = dict(enumerate(LABELS))
    model = nt.load_model(args.model, quant=quant, task="classify", id2label=names)
    config = nt.LoraConfig(task_type=nt.TaskType.SEQ_CLS, target_modules="all-linear")
    model = nt.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for _ in range(args.steps):
        model(
            **batch.to(model.device), labels=torch.tensor(labels).to(model.device)
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(args.out)
else:
    model = nt.load_model(args.out)

with torch.no_grad():
    logits = model.eval()(**batch.to(model.device)).logits
predicted = [model.config.id2label[index] for index in logits.argmax(1).tolist()]
print(json.dumps({"labels": predicted, "logits": logits.tolist()}))
