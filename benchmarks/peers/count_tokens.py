"""Print how many GPT-2 tokens the texts of the JSON list on standard input come to."""

import json
import sys

from tokenizers import Tokenizer

tokenizer = Tokenizer.from_pretrained("openai-community/gpt2").compile()
print(sum(len(tokenizer.encode(text).ids) for text in json.load(sys.stdin)))
