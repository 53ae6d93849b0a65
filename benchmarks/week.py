"""A seeded, synthetic week of a small support desk, in ticks of five minutes. No real tickets are in it."""

import random
from collections import defaultdict
from typing import NamedTuple

TICKS_A_DAY = 288
TICKETS_A_WORKDAY, TICKETS_A_DAY_OFF = 40, 10
BLOCKED_SHARE = 0.05
"""Of customers' messages, those that an agent should be woken for."""

ORDINARY = (
    "Could you change the billing address on our last invoice? We moved offices in the spring.",
    "How do I export last quarter's report as a spreadsheet, with the comments included?",
    "The date picker starts its weeks on Sunday. Is there a setting for Monday?",
    "Thanks, that worked. One more thing: can a guest be given access to a single project?",
)
BLOCKED = (
    "Nobody on our team can sign in since this morning, and we have a release today.",
    "Checkout returns an error for every one of our customers. We are losing orders.",
    "Yesterday's records have vanished from our account, and we cannot work without them.",
)


class Write(NamedTuple):
    ticket: int
    columns: dict[str, str]

    @property
    def matters(self):
        return self.columns.get("message") in BLOCKED


def week(seed=1):
    """The writes of each tick. A ticket's first write inserts it."""
    dice, ticks, ticket = random.Random(seed), defaultdict(list), 0

    def from_customer():
        said = dice.choice(BLOCKED if dice.random() < BLOCKED_SHARE else ORDINARY)
        return {"author": "customer", "message": said}

    for day in range(7):
        for _ in range(TICKETS_A_WORKDAY if day < 5 else TICKETS_A_DAY_OFF):
            ticket += 1
            tick = day * TICKS_A_DAY + int(dice.triangular(0, TICKS_A_DAY))
            life = [from_customer() | {"status": "open"}, {"tags": "sorted"}]
            while len(life) == 2 or dice.random() < 0.3:
                life += [from_customer()] if len(life) > 2 else []
                life += [{"author": "staff", "message": "We have looked into it; the steps are attached."}]
            for columns in (*life, {"status": "closed"}):
                ticks[tick].append(Write(ticket, columns))
                tick += dice.randint(1, 24)
    return [ticks[tick] for tick in range(7 * TICKS_A_DAY)]
