import json
import os
import random
import subprocess

from tests.routine.expressions import random_javascript, result_of, variables
from tests.support.tools import need
from wakegate.routine.expression.program import ExpressionError

# JSON alone would not tell undefined, NaN and -0 from their neighbours.
DESCRIBE = "[{}].map(v => [typeof v, String(v), v, !v, typeof v === 'number' && 1 / v > 0])"
IN_NODE = """
const {texts, variables} = JSON.parse(require("fs").readFileSync(0, "utf8"));
const wellFormed = (key, value) => typeof value === "string" ? Buffer.from(value).toString() : value;
console.log(JSON.stringify(texts.map(text => {
  const compiled = new Function(...Object.keys(variables), `return ${text}`);
  try { return compiled(...Object.values(variables)) } catch { return "error" }
}), wellFormed));
"""


def ours(text):
    try:
        return result_of(text).value
    except ExpressionError:
        return "error"


def as_doubles(text):
    return json.dumps(json.loads(text, parse_int=float), sort_keys=True)


def test_random_expressions_mean_what_they_mean_in_node():
    chance = random.Random(2027)
    made = (random_javascript(chance, chance.choice("NSBLV"), chance.randint(1, 4)) for _ in range(6000))
    texts = [DESCRIBE.format(each) for each in dict.fromkeys(made)]
    answers = subprocess.run(
        [need("node", "apt-get install nodejs"), "-e", IN_NODE],
        input=json.dumps({"texts": texts, "variables": variables()}),
        env=os.environ | {"TZ": "UTC"},
        capture_output=True,
        encoding="utf-8",
        check=True,
    )
    expected = json.loads(answers.stdout)
    differing = [
        (text, answer, ours(text))
        for text, answer in zip(texts, expected, strict=True)
        if as_doubles(json.dumps(ours(text))) != as_doubles(json.dumps(answer))
    ]
    assert not differing, "\n".join(map(str, sorted(differing, key=lambda each: len(each[0]))[:20]))
    assert 0 < expected.count("error") < len(texts) / 5
