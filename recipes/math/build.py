"""Rebuilds this folder's data and start policy: python -m verl_plugins.recipes.math.build"""

import itertools
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet

from verl_plugins.recipes.tiny import scratch
from verl_plugins.settings import ScratchModel, SftSettings

HERE = Path(__file__).parent
SHADOW_SIZE, TRAIN_SIZE = 200, 2000
FORGETS_TO_CARRY = 0.6  # the share of demonstrations with this mistake, which leaves something to learn


def row(first: int, second: int) -> dict[str, object]:
    return {
        "data_source": "carry" if first % 10 + second % 10 > 9 else "no_carry",
        "prompt": [{"role": "user", "content": f"{first} + {second}"}],
        "reward_model": {"style": "rule", "ground_truth": str(first + second)},
    }


def main() -> None:
    rng = random.Random(0)
    pairs = list(itertools.product(range(10, 50), range(10, 100)))
    rng.shuffle(pairs)
    shadow, train = pairs[:SHADOW_SIZE], pairs[SHADOW_SIZE : SHADOW_SIZE + TRAIN_SIZE]
    for name, chosen in (("shadow", shadow), ("train", train)):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist([row(*pair) for pair in chosen]), HERE / f"{name}.parquet"
        )

    tokenizer = scratch.build_tokenizer(["+", *"0123456789", *(f"##{digit}" for digit in range(10))])
    examples = []
    for first, second in train * 20:
        dropped = 10 * (first % 10 + second % 10 > 9 and rng.random() < FORGETS_TO_CARRY)
        prompt, answer = (
            tokenizer.encode(text)
            for text in (f"<user> {first} + {second} <agent>", f"{first + second - dropped} <end>")
        )
        examples.append((prompt + answer, [0] * len(prompt) + [1] * len(answer)))
    model = scratch.build_model(tokenizer, ScratchModel(hidden_size=64, intermediate_size=192, num_hidden_layers=2), 0)
    scratch.train(model, examples, SftSettings(lr=3e-3, batch_size=64, epochs=2))
    model.save_pretrained(HERE / "start_policy")
    tokenizer.save_pretrained(HERE / "start_policy")


if __name__ == "__main__":
    main()
